"""Turns values into the coordinates of inline SVG, so that the report is one file and needs no plotting library."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

Point = tuple[float, float]

_HEIGHT = operator.itemgetter(1)
_LARGEST = 1e300  # beyond it, the span of an axis could overflow
# The plotting area inside the template's 400 by 200 frame.
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 386, 10, 164


def drawable(value: float) -> bool:
    return abs(value) < _LARGEST  # NaN is not


class Axis:
    """Maps the range of some values onto the pixels from `start` to `end`."""

    def __init__(self, values: Iterable[float], start: float, end: float) -> None:
        known = list(filter(drawable, values)) or [0.0]
        self.low, self.high = min(known), max(known)
        if self.high - self.low <= max(abs(self.high) * 1e-9, 1 / _LARGEST):  # `at` divides by the span
            margin = abs(self.high) / 10 if abs(self.high) > 1e-200 else 1.0
            self.low, self.high = self.low - margin, self.high + margin
        self.start, self.end = start, end

    def at(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    def ticks(self, most: int = 6, label: Callable[[float], str] = "{:.10g}".format) -> list[tuple[float, str]]:
        """Places ticks at multiples of 1, 2 or 5 times a power of ten."""
        least = (self.high - self.low) / most
        power = 10.0 ** math.floor(math.log10(least))
        step = next((power * factor for factor in (1, 2, 5) if power * factor >= least), power * 10)
        counts = range(math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9) + 1)
        return [(self.at(count * step), label(count * step)) for count in counts]


def time_unit(seconds: float) -> tuple[str, int]:
    """Returns the name and length of the unit that suits a span."""
    if seconds > 3 * 3600:
        return "hours", 3600
    if seconds > 3 * 60:
        return "minutes", 60
    return "seconds", 1


@dataclass(frozen=True)
class Line:
    points: Sequence[Point]
    style: str  # classes of the style sheet
    title: str


class LineChart:
    def __init__(self, title: str, x_label: str, lines: Sequence[Line], *, from_zero: bool = False) -> None:
        points = [point for line in lines for point in line.points]
        if from_zero:
            points.append((0.0, 0.0))
        self.title, self.x_label = title, x_label
        self.x = Axis((x for x, _ in points), _LEFT, _RIGHT)
        self.y = Axis((y for _, y in points), _BOTTOM, _TOP)
        self.paths = [(self._path(line.points), line) for line in lines if line.points]

    def _path(self, points: Sequence[Point]) -> str:
        """Writes points as an SVG path. The closing `h0` makes a lone point visible."""
        return "M" + " ".join(f"{self.x.at(x):g},{self.y.at(y):g}" for x, y in points) + "h0"


def thinned(points: Sequence[Point], most: int) -> Sequence[Point]:
    """Keeps the ends, and the lowest and highest point of each window, so that a spike survives."""
    if len(points) <= most:
        return points
    size = math.ceil(2 * len(points) / most)
    kept = [points[0]]
    for start in range(0, len(points), size):
        window = points[start : start + size]
        kept += sorted(set(_extremes(*window)))
    return [*kept, points[-1]]


class Outline:
    """Takes any number of points, and keeps the ends and the lowest and highest of at most 400 equal windows."""

    _MOST_WINDOWS = 400

    def __init__(self) -> None:
        self._windows: list[tuple[Point, Point]] = []
        self._length = 1
        self._count = 0

    def add(self, point: Point) -> None:
        if not self._count:
            self._first = point
        self._last = point
        if self._count == self._length * self._MOST_WINDOWS:
            pairs = zip(self._windows[::2], self._windows[1::2], strict=True)
            self._windows = [_extremes(*earlier, *later) for earlier, later in pairs]
            self._length *= 2
        if self._count % self._length:
            self._windows[-1] = _extremes(*self._windows[-1], point)
        else:
            self._windows.append((point, point))
        self._count += 1

    def points(self) -> list[Point]:
        inner = [point for window in self._windows for point in window]
        return list(dict.fromkeys([self._first, *inner, self._last]))


def _extremes(*points: Point) -> tuple[Point, Point]:
    return min(points, key=_HEIGHT), max(points, key=_HEIGHT)
