"""Means and intervals over splits whose training sets overlap."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from foldrunner.store.records import SplitInfo


@dataclass(frozen=True)
class Estimate:
    mean: float = math.nan
    std: float = math.nan
    ci_low: float = math.nan
    ci_high: float = math.nan


def overlap(splits: Sequence[SplitInfo], folds: int) -> float:
    """Mean validation size over mean training size. Without sizes, that of k equal folds."""
    train = sum(split.train_size or 0 for split in splits)
    if train:
        return sum(split.val_size or 0 for split in splits) / train
    return 1 / (folds - 1) if folds > 1 else 0.0  # one fold: repeats of a run that differ only in their seed


def corrected_error(std: float, count: int, overlap: float) -> float:
    """Nadeau and Bengio's standard error. The plain one is too small, as folds share training cases."""
    return std * math.sqrt(1 / count + overlap)


def estimate(values: Sequence[float], overlap: float) -> Estimate:
    if len(values) < 2:
        return Estimate(*values)
    from scipy.special import stdtrit

    with np.errstate(invalid="ignore", over="ignore"):
        mean, std = float(np.mean(values)), float(np.std(values, ddof=1))
    half = float(stdtrit(len(values) - 1, 0.975)) * corrected_error(std, len(values), overlap)
    return Estimate(mean, std, mean - half, mean + half)
