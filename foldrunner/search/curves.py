"""A trial's objective by step, and a forecast of where an unfinished one will end. Higher is better here."""

from __future__ import annotations

import bisect
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from foldrunner.search.scoreboard import variance

_MOST_POINTS = 512
_WINDOW = 0.15  # of a whole training, over which a noisy curve is averaged
_SLOPE_KEPT = 0.3  # the share of its extra slope that a late riser is granted up to the end


class Curve:
    """Takes any number of points in little memory, by averaging ever more neighbours."""

    def __init__(self, points: Iterable[tuple[float, float]] = ()) -> None:
        self.steps: list[float] = []
        self._values: list[float] = []
        self._waiting: list[float] = []
        self._stride = 1
        for step, value in points:
            self.add(step, value)

    def add(self, step: float, value: float) -> None:
        if self.steps and step <= self.steps[-1]:  # a restart goes over these steps again
            redone = bisect.bisect_left(self.steps, step)
            del self.steps[redone:], self._values[redone:], self._waiting[:]
        self._waiting.append(value if math.isfinite(value) else -math.inf)
        if len(self._waiting) < self._stride:
            return
        self.steps.append(step)
        self._values.append(_mean(self._waiting))
        self._waiting = []
        if len(self.steps) == _MOST_POINTS:
            self.steps = self.steps[1::2]
            self._values = [_mean(self._values[at : at + 2]) for at in range(0, _MOST_POINTS, 2)]
            self._stride *= 2

    def stretched(self, last: float) -> Curve:
        """Over a training that starts at the same step and ends at `last`."""
        first = self.steps[0]
        if last == self.steps[-1]:
            return self
        factor = (last - first) / (self.steps[-1] - first)
        return Curve(zip((first + (step - first) * factor for step in self.steps), self._values, strict=True))

    def level(self, step: float, window: float) -> float | None:
        """The mean over the window that ends at `step`, or else the last value before it. `None` before the first."""
        end = bisect.bisect_right(self.steps, step)
        start = min(bisect.bisect_right(self.steps, step - window), end - 1)
        return _mean(self._values[start:end]) if end else None


def _mean(values: list[float]) -> float:
    """Of the numbers, as a metric such as a Hausdorff distance is undefined now and then."""
    finite = [value for value in values if value > -math.inf]
    return sum(finite) / len(finite) if finite else -math.inf


@dataclass(frozen=True)
class Finished:
    config: str
    curve: Curve
    score: float


@dataclass(frozen=True)
class Forecast:
    score: float
    deviation: float


@dataclass(frozen=True)
class Span:
    """The steps of a whole training."""

    first: float
    last: float

    @property
    def window(self) -> float:
        return _WINDOW * (self.last - self.first)

    def at(self, share: float) -> float:
        return self.first + share * (self.last - self.first)


def forecast(config: str, curve: Curve, step: float, span: Span, finished: Sequence[Finished]) -> Forecast | None:
    """From what finished trials gained after this step. Where they differ much in that, an early value says little."""
    level = curve.level(step, span.window)
    gains: dict[str, list[float]] = {}
    slopes = []
    for one in finished:
        their_level = one.curve.level(step, span.window)
        if their_level is not None and math.isfinite(their_level):
            gains.setdefault(one.config, []).append(one.score - their_level)
            slopes.append(_slope(one.curve, step, span))
    if level is None or len(slopes) < 2:
        return None
    all_gains = [gain for of_config in gains.values() for gain in of_config]
    deviation = math.sqrt(variance(all_gains))
    if config in gains:  # a slow starter is slow on every split
        repeated = [variance(of_config) for of_config in gains.values() if len(of_config) > 1]
        if repeated:
            deviation = math.sqrt(statistics.fmean(repeated) * (1 + 1 / len(gains[config])))
        return Forecast(level + statistics.fmean(gains[config]), deviation)
    extra_slope = max(0.0, _slope(curve, step, span) - statistics.median(slopes))
    extra_gain = _SLOPE_KEPT * extra_slope * (span.last - step)  # a guess, which may be off by as much again
    return Forecast(level + statistics.median(all_gains) + extra_gain, math.hypot(deviation, extra_gain))


def _slope(curve: Curve, step: float, span: Span) -> float:
    now, before = curve.level(step, span.window), curve.level(step - span.window, span.window)
    if now is None or before is None or not math.isfinite(now - before):
        return 0.0
    return (now - before) / span.window
