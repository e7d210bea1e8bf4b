"""Means, intervals and tests over splits whose training sets overlap.

Such scores are not independent, so plain intervals would be too narrow and plain p-values too small. Scores
without any spread are no evidence of their precision, so they get neither.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from foldrunner.core.store.records import SplitInfo

ROUNDING = 1e-12  # of a number's size
_FLOAT32_ROUNDING = 3e-7
_FEWEST_PRINTED_DECIMALS = 3  # scores with fewer, such as 0.85, are more often exact


@dataclass(frozen=True)
class Estimate:
    n: int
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


def per_distinct_split(values: Sequence[float], splits: Sequence[SplitInfo]) -> list[float]:
    """Averages the scores of identical splits, so that further seeds or copies do not pass for new folds.

    A repeat whose folds all have the scores of an earlier repeat's is a copy, as from a script that fixes its seed.
    """
    if len({split.digest or split.fold for split in splits}) == len(splits):
        return list(values)
    by_repeat: dict[int, dict[int, float]] = defaultdict(dict)
    for value, split in zip(values, splits, strict=True):
        by_repeat[split.repeat][split.fold] = value
    originals: dict[int, dict[int, float]] = {}
    for repeat, scores in sorted(by_repeat.items(), key=lambda item: -len(item[1])):
        if len(scores) == 1 or not any(scores.items() <= earlier.items() for earlier in originals.values()):
            originals[repeat] = scores
    alike: dict[str, list[float]] = defaultdict(list)
    for value, split in zip(values, splits, strict=True):
        if split.repeat in originals:
            alike[split.digest or split.name].append(value)
    return [_mean(scores) for scores in alike.values()]


def _mean(values: Sequence[float]) -> float:
    """Computes in plain Python, which is quicker than NumPy on a handful of folds."""
    if not values or not math.isfinite(sum(values)):
        return sum(values) if values else math.nan
    return values[0] if min(values) == max(values) else math.fsum(values) / len(values)


def _deviation(values: Sequence[float], rounding: float) -> float:
    """Returns the sample deviation, which is 0 if the values differ by no more than `rounding`."""
    if len(values) < 2 or not math.isfinite(sum(values)):
        return math.nan
    if max(values) - min(values) <= rounding:
        return 0.0
    mean = _mean(values)
    return math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - 1)


def _rounding_of_differences(scores: Sequence[float]) -> float:
    """Returns how far equal differences can lie apart after their scores were printed, or kept as float32."""
    size = max(map(abs, scores), default=0.0)
    decimals = next((count for count in range(11) if all(round(score, count) == score for score in scores)), None)
    if decimals is not None and decimals >= _FEWEST_PRINTED_DECIMALS:
        return 1.5 * 10.0**-decimals
    if decimals is None and size < 1e38 and all(float(np.float32(score)) == score for score in scores):
        return _FLOAT32_ROUNDING * size
    return ROUNDING * size


def estimate(values: Sequence[float], splits: Sequence[SplitInfo], folds: int) -> Estimate:
    """Returns the mean with its corrected 95% interval. `n` counts the distinct splits."""
    distinct, mean = per_distinct_split(values, splits), _mean(values)
    std = _deviation(distinct, ROUNDING * abs(mean))
    if not std > 0:
        return Estimate(len(distinct), mean, std)
    from scipy.special import stdtrit

    half = float(stdtrit(len(distinct) - 1, 0.975)) * corrected_error(std, len(distinct), overlap(splits, folds))
    return Estimate(len(distinct), mean, std, mean - half, mean + half)


def paired_test(a: Sequence[float], b: Sequence[float], splits: Sequence[SplitInfo], folds: int) -> PairedTest:
    """Applies the corrected resampled t-test to a minus b, two-sided."""
    differences = [first - second for first, second in zip(a, b, strict=True)]
    distinct, mean = per_distinct_split(differences, splits), _mean(differences)
    std = _deviation(distinct, _rounding_of_differences([*a, *b]))
    if not std > 0:
        return PairedTest(len(distinct), mean)
    from scipy.special import stdtr

    t = mean / corrected_error(std, len(distinct), overlap(splits, folds))
    return PairedTest(len(distinct), mean, t, 2 * float(stdtr(len(distinct) - 1, -abs(t))))


def holm(p_values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Applies Holm's step-down adjustment. A NaN is no test: it stays NaN, and does not count against the others."""
    tests = np.count_nonzero(~np.isnan(p_values))
    order = np.argsort(p_values)[:tests]  # NaN sorts last
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.minimum(np.maximum.accumulate(p_values[order] * np.arange(tests, 0, -1)), 1)
    return adjusted
