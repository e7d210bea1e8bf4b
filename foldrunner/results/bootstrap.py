"""Bootstraps pooled predictions, for intervals, paired differences and an unbiased score of the best config.

The bootstrap draws units: cases, or whole groups. A draw is a row of counts, one per unit, which all configs and
repeats share. A mean under any number of draws is then one product of matrices.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foldrunner.results.statistics import ROUNDING

LEAST_UNITS = 10  # for an interval
_LEAST_P = 1e-6
_CELLS_AT_ONCE = 4_000_000

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Function = Callable[[Any, Any], Any]


class Scorer:
    """Scores configs under draws. It is made from rows, one per case and repeat, each with its unit and repeat."""

    draws = 2000

    def __init__(self, units: Integers, repeats: Integers, configs: int) -> None:
        distinct, self.units = np.unique(units, return_inverse=True)
        self.unit_count, self.configs = len(distinct), range(configs)
        self.repeats = [np.flatnonzero(repeats == repeat) for repeat in np.unique(repeats)]

    def scores(self, counts: Floats, configs: Sequence[int]) -> Floats:
        """Returns a row per draw and a column per config, with NaN where a score is undefined.

        Repeats are scored apart and averaged.
        """
        with np.errstate(all="ignore"):
            each = [self._of_repeat(repeat, counts, configs) for repeat in range(len(self.repeats))]
            return np.asarray(np.mean(each, axis=0))

    def plain_scores(self) -> Floats:
        """Returns each config's score with every unit counted once."""
        return np.asarray(self.scores(np.ones((1, self.unit_count)), self.configs)[0])

    def _of_repeat(self, repeat: int, counts: Floats, configs: Sequence[int]) -> Floats:
        raise NotImplementedError


class MeanScorer(Scorer):
    """Averages a number per case."""

    def __init__(self, units: Integers, repeats: Integers, numbers: Sequence[Floats]) -> None:
        super().__init__(units, repeats, len(numbers))
        self._sizes, self._sums = [], []
        for rows in self.repeats:
            self._sizes.append(np.bincount(self.units[rows], minlength=self.unit_count).astype(float))
            self._sums.append(np.array([np.bincount(self.units[rows], one[rows], self.unit_count) for one in numbers]))

    def _of_repeat(self, repeat: int, counts: Floats, configs: Sequence[int]) -> Floats:
        sums = self._sums[repeat] if configs is self.configs else self._sums[repeat][list(configs)]
        return np.asarray((counts @ sums.T) / (counts @ self._sizes[repeat])[:, None])


class FunctionScorer(Scorer):
    """Calls the user's metric on each draw."""

    draws = 1000  # a call of one of scikit-learn's metrics takes a millisecond or more

    def __init__(
        self, units: Integers, repeats: Integers, function: Function, truth: Any, predictions: Sequence[Any]
    ) -> None:
        super().__init__(units, repeats, len(predictions))
        self._function, self._truth, self._predictions = function, truth, predictions

    def _of_repeat(self, repeat: int, counts: Floats, configs: Sequence[int]) -> Floats:
        rows = self.repeats[repeat]
        scores = np.full((len(counts), len(configs)), np.nan)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as that a draw has one class only
            for draw, times in enumerate(counts):
                drawn = np.repeat(rows, times[self.units[rows]].astype(np.int64))
                if drawn.size:
                    scores[draw] = [self._call(drawn, config) for config in configs]
        return scores

    def _call(self, rows: Integers, config: int) -> float:
        try:
            return float(self._function(self._truth[rows], self._predictions[config][rows]))
        except (ValueError, ArithmeticError, IndexError):  # it has worked on all cases, so these are too few
            return math.nan


class AucScorer(Scorer):
    """Computes the area under the ROC curve of two classes from one sort, and then only sums. A tie counts half."""

    def __init__(
        self, units: Integers, repeats: Integers, is_positive: NDArray[np.bool_], predictions: Sequence[Floats]
    ) -> None:
        super().__init__(units, repeats, len(predictions))
        self._sorted = {}
        for repeat, rows in enumerate(self.repeats):
            positives, negatives = rows[is_positive[rows]], rows[~is_positive[rows]]
            for config, values in enumerate(predictions):
                rising = negatives[np.argsort(values[negatives])]
                below = np.searchsorted(values[rising], values[positives], side="left")
                up_to = np.searchsorted(values[rising], values[positives], side="right")
                self._sorted[repeat, config] = self.units[positives], self.units[rising], below, up_to

    def _of_repeat(self, repeat: int, counts: Floats, configs: Sequence[int]) -> Floats:
        scores = np.empty((len(counts), len(configs)))
        by_unit = np.ascontiguousarray(counts.T)
        for column, config in enumerate(configs):
            positives, negatives, below, up_to = self._sorted[repeat, config]
            running = np.zeros((len(negatives) + 1, len(counts)))
            np.cumsum(by_unit[negatives], axis=0, out=running[1:])
            weights = by_unit[positives]
            wins = np.einsum("pd,pd->d", weights, running[below] + running[up_to]) / 2
            scores[:, column] = wins / (weights.sum(axis=0) * running[-1])
        return scores


@dataclass(frozen=True)
class Bootstrapped:
    value: float = math.nan
    ci_low: float = math.nan
    ci_high: float = math.nan
    dropped_draws: int = 0


@dataclass(frozen=True)
class Difference:
    """A config's score minus the baseline's, with its 95% interval and its two-sided p-value."""

    difference: float = math.nan
    difference_low: float = math.nan
    difference_high: float = math.nan
    p: float = math.nan


def _draws(scorer: Scorer, seed: int) -> Iterator[Floats]:
    """Yields the draws in batches, so that memory does not grow with their number."""
    generator, count = np.random.default_rng(seed), scorer.unit_count
    at_once = max(1, _CELLS_AT_ONCE // len(scorer.units))
    for start in range(0, scorer.draws, at_once):
        counts = np.empty((min(at_once, scorer.draws - start), count))
        for row in counts:
            row[:] = np.bincount(generator.integers(0, count, count), minlength=count)
        yield counts


def tail(units: int) -> float:
    """Returns the share of draws beyond each end of a 95% interval.

    Plain percentiles are too narrow on few units, as a z interval is beside a t interval. This widens them by as
    much: the expanded percentile interval.
    """
    from scipy.special import ndtr, stdtrit

    return float(ndtr(math.sqrt(units / (units - 1)) * stdtrit(units - 1, 0.025)))


def _with_interval(value: float, scores: Floats, share: float, size: float = 0.0) -> Bootstrapped:
    """Adds the interval, unless it has no width: 20 right of 20 do not prove that all will be."""
    defined = scores[np.isfinite(scores)]
    dropped = len(scores) - len(defined)
    if defined.size and math.isfinite(value):
        low, high = np.quantile(defined, [share, 1 - share]).tolist()
        if high - low > ROUNDING * max(abs(value), size):
            return Bootstrapped(value, low, high, dropped)
    return Bootstrapped(value, dropped_draws=dropped)


class Bootstrap:
    """Scores all configs on the same draws. With too few units, or `drawn=False`, it gives the scores alone."""

    def __init__(self, scorer: Scorer, seed: int, *, drawn: bool = True) -> None:
        self._values, self._units = scorer.plain_scores().tolist(), scorer.unit_count
        self._scores: Floats | None = None
        if drawn and self._units >= LEAST_UNITS and any(map(math.isfinite, self._values)):
            self._scores = np.concatenate([scorer.scores(counts, scorer.configs) for counts in _draws(scorer, seed)])

    def interval(self, config: int) -> Bootstrapped:
        if self._scores is None:
            return Bootstrapped(self._values[config])
        return _with_interval(self._values[config], self._scores[:, config], tail(self._units))

    def difference(self, config: int, baseline: int) -> Difference:
        value = self._values[config] - self._values[baseline]
        if self._scores is None:
            return Difference(value)
        with np.errstate(all="ignore"):
            drawn = self._scores[:, config] - self._scores[:, baseline]
        size = abs(self._values[baseline])
        found = _with_interval(value, drawn, tail(self._units), size)
        if math.isnan(found.ci_low):
            return Difference(value)
        return Difference(value, found.ci_low, found.ci_high, self._p_value(drawn[np.isfinite(drawn)], ROUNDING * size))

    def _p_value(self, differences: Floats, rounding: float) -> float:
        """Returns the level at which the interval reaches 0, so that the two agree. It undoes `tail`.

        Beyond the last draw, the draws are taken to be normal.
        """
        from scipy.special import ndtri, stdtr

        beyond = min(np.count_nonzero(differences <= rounding), np.count_nonzero(differences >= -rounding))
        z = float(ndtri(min(0.5, (beyond + 1) / (len(differences) + 1))))
        if not beyond:  # else p would stop at 0.001, which Holm's factor for a large table lifts over 0.05
            z = min(z, -abs(float(differences.mean() / differences.std())))
        return max(_LEAST_P, 2 * float(stdtr(self._units - 1, z * math.sqrt((self._units - 1) / self._units))))


def corrected_best(scorer: Scorer, configs: Sequence[int], sign: int, seed: int) -> Bootstrapped:
    """Corrects the best score for bias: each draw chooses a config, which is scored on the units left out.

    `sign` is 1 where higher is better, and else -1.
    """
    batches = []
    for counts in _draws(scorer, seed):
        within = sign * scorer.scores(counts, configs)
        can_choose = np.isfinite(within).any(axis=1)
        chosen = np.where(np.isfinite(within), within, -np.inf).argmax(axis=1)  # a tie goes to the earlier
        left_out = np.full(len(counts), np.nan)
        for position in np.unique(chosen[can_choose]):
            draws = can_choose & (chosen == position)
            left_out[draws] = scorer.scores((counts[draws] == 0).astype(float), [configs[position]])[:, 0]
        batches.append(left_out)
    scores = np.concatenate(batches)
    defined = scores[np.isfinite(scores)]
    value = float(defined.mean()) if defined.size else math.nan
    if scorer.unit_count < LEAST_UNITS:
        return Bootstrapped(value, dropped_draws=len(scores) - len(defined))
    return _with_interval(value, scores, 0.025)
