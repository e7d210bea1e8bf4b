"""Means, intervals and tests over splits whose training sets overlap.

Such scores are not independent, so plain intervals would be too narrow and plain p-values too small.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foldrunner.core.store.records import SplitInfo


@dataclass(frozen=True)
class Estimate:
    mean: float = math.nan
    std: float = math.nan
    ci_low: float = math.nan
    ci_high: float = math.nan


@dataclass(frozen=True)
class PairedTest:
    n: int
    difference: float = math.nan
    t: float = math.nan
    p: float = math.nan


def overlap(splits: Sequence[SplitInfo], folds: int) -> float:
    """Returns the mean validation size over the mean training size, or without sizes that of k equal folds."""
    train = sum(split.train_size or 0 for split in splits)
    if train:
        return sum(split.val_size or 0 for split in splits) / train
    return 1 / (folds - 1) if folds > 1 else 0.0  # one fold: repeats of a run that differ only in their seed


def corrected_error(std: float, count: int, overlap: float) -> float:
    """Returns Nadeau and Bengio's standard error. The plain one is too small, as folds share training cases."""
    return std * math.sqrt(1 / count + overlap)


def _mean_and_deviation(values: Sequence[float]) -> tuple[float, float]:
    """Computes both in plain Python, which is quicker than NumPy on a handful of folds."""
    total = sum(values)
    if not math.isfinite(total):
        return total, math.nan
    if min(values) == max(values):  # rounding must not turn no spread into a tiny one
        return values[0], 0.0
    mean = math.fsum(values) / len(values)
    return mean, math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - 1)


def estimate(values: Sequence[float], overlap: float) -> Estimate:
    if len(values) < 2:
        return Estimate(*values)
    from scipy.special import stdtrit

    mean, std = _mean_and_deviation(values)
    half = float(stdtrit(len(values) - 1, 0.975)) * corrected_error(std, len(values), overlap)
    return Estimate(mean, std, mean - half, mean + half)


def paired_test(differences: Sequence[float], overlap: float) -> PairedTest:
    """Applies the corrected resampled t-test, two-sided."""
    count = len(differences)
    if count < 2:
        return PairedTest(count, *differences)
    from scipy.special import stdtr

    mean, std = _mean_and_deviation(differences)
    error = corrected_error(std, count, overlap)
    t = mean / error if error else mean * math.inf  # NaN where the two agree on every split
    return PairedTest(count, mean, t, 2 * float(stdtr(count - 1, -abs(t))))


def holm(p_values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Applies Holm's step-down adjustment. A NaN is no test: it stays NaN, and does not count against the others."""
    tests = np.count_nonzero(~np.isnan(p_values))
    order = np.argsort(p_values)[:tests]  # NaN sorts last
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.minimum(np.maximum.accumulate(p_values[order] * np.arange(tests, 0, -1)), 1)
    return adjusted
