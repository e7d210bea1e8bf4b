"""Holds a trial's objective by step, and forecasts when and where it will end. Higher is better here."""

from __future__ import annotations

import bisect
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Params = Mapping[str, Any]

_MOST_POINTS = 512
_WINDOW = 0.15  # of a whole training, over which a noisy curve is averaged
_SLOPE_KEPT = 0.3  # the share of its extra slope that a late riser is granted up to the end


@dataclass(init=False)
class Curve:
    """Takes any number of points in little memory, by averaging ever more neighbours."""

    steps: list[float]
    _values: list[float]

    def __init__(self, points: Iterable[tuple[float, float]] = ()) -> None:
        self.steps, self._values = [], []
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

    def rescaled(self, last: float) -> Curve:
        """Returns this curve spread over a training that starts at the same step and ends at `last`."""
        first = self.steps[0]
        if last == self.steps[-1]:
            return self
        factor = (last - first) / (self.steps[-1] - first)
        return Curve(zip((first + (step - first) * factor for step in self.steps), self._values, strict=True))

    def smoothed(self, step: float, window: float) -> float | None:
        """Returns the mean over the window that ends at `step`, or else the last value before it, if there is one."""
        end = bisect.bisect_right(self.steps, step)
        start = min(bisect.bisect_right(self.steps, step - window), end - 1)
        return _mean(self._values[start:end]) if end else None


def _mean(values: list[float]) -> float:
    """Averages the finite values, as a metric such as a Hausdorff distance is undefined now and then."""
    finite = [value for value in values if value > -math.inf]
    return sum(finite) / len(finite) if finite else -math.inf


def variance(values: list[float]) -> float:
    """Returns the sample variance. That of `statistics` is exact, and too slow to take after every trial."""
    mean = statistics.fmean(values)
    return sum((value - mean) * (value - mean) for value in values) / (len(values) - 1)


@dataclass(frozen=True)
class Finished:
    """Holds the curve and the score of a done trial."""

    config: str
    curve: Curve
    score: float


@dataclass(frozen=True)
class Forecast:
    """Holds the score that a running trial is expected to end with."""

    score: float
    deviation: float


@dataclass(frozen=True)
class Span:
    """Holds the first and the last step of a whole training."""

    first: float
    last: float

    @property
    def window(self) -> float:
        return _WINDOW * (self.last - self.first)

    def at(self, share: float) -> float:
        return self.first + share * (self.last - self.first)


def forecast(config: str, curve: Curve, step: float, span: Span, finished: Sequence[Finished]) -> Forecast | None:
    """Forecasts a trial's score from what finished trials gained after this step.

    Where their gains differ much, an early value says little, and the forecast's deviation is large.
    """
    value = curve.smoothed(step, span.window)
    gains: dict[str, list[float]] = {}
    slopes = []
    for one in finished:
        their_value = one.curve.smoothed(step, span.window)
        if their_value is not None and math.isfinite(their_value):
            gains.setdefault(one.config, []).append(one.score - their_value)
            slopes.append(_slope(one.curve, step, span))
    if value is None or len(slopes) < 2:
        return None
    all_gains = [gain for of_config in gains.values() for gain in of_config]
    deviation = math.sqrt(variance(all_gains))
    if config in gains:  # a slow starter is slow on every split
        repeated = [variance(of_config) for of_config in gains.values() if len(of_config) > 1]
        if repeated:
            deviation = math.sqrt(statistics.fmean(repeated) * (1 + 1 / len(gains[config])))
        return Forecast(value + statistics.fmean(gains[config]), deviation)
    extra_slope = max(0.0, _slope(curve, step, span) - statistics.median(slopes))
    extra_gain = _SLOPE_KEPT * extra_slope * (span.last - step)  # a guess, which may be off by as much again
    return Forecast(value + statistics.median(all_gains) + extra_gain, math.hypot(deviation, extra_gain))


def _slope(curve: Curve, step: float, span: Span) -> float:
    now, before = curve.smoothed(step, span.window), curve.smoothed(step - span.window, span.window)
    if now is None or before is None or not math.isfinite(now - before):
        return 0.0
    return (now - before) / span.window


def predict_last_step(params: Params, finished: Sequence[tuple[Params, float]]) -> float | None:
    """Predicts the last step of a config that has not finished a split, or returns `None` if that cannot be done.

    A search over epochs or batch size gives curves of different lengths. A long schedule is behind a short one at the
    same step, and may still win. `finished` has other configs' parameters, each with its last step.
    """
    groups = {name: _last_steps_by_value(name, finished) for name in params}
    if _are_alike([last for _, last in finished]):
        # A parameter that all of them share may yet be the one that decides.
        is_untried = any(len(groups[name]) == 1 and repr(params[name]) not in groups[name] for name in params)
        return None if is_untried else max(last for _, last in finished)
    predicted = []
    for name, by_value in groups.items():
        decides = len(by_value) < len(finished) and all(map(_are_alike, by_value.values()))
        if decides:
            predicted += by_value.get(repr(params[name]), [math.nan])
    return max(predicted) if predicted and _are_alike(predicted) else None


def _last_steps_by_value(name: str, finished: Sequence[tuple[Params, float]]) -> dict[str, list[float]]:
    by_value: dict[str, list[float]] = {}
    for params, last in finished:
        by_value.setdefault(repr(params.get(name)), []).append(last)
    return by_value


def _are_alike(steps: list[float]) -> bool:
    return all(math.isclose(step, steps[0], rel_tol=0.1) for step in steps)
