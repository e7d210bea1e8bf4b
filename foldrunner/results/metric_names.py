"""What a metric's name and scores suggest about it: which way is better, and what range it cannot leave.

These are guesses, since a run knows the direction of its objective alone. They never change a figure.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

_COSTS = re.compile(
    r"\w*loss|err(or)?s?|r?mse|mae|mape|nll|ece|brier|perplexity|hd|hausdorff|ass?d|distance|seconds|time"
)
_SHARES = re.compile(r"dice|dsc|m?iou|jaccard|acc(uracy)?|au(ro|pr)?c|f|precision|recall|sensitivity|specificity|nsd")
_SIGNED = re.compile(r"r|mcc|kappa|corr(elation)?|pearson|spearman|bias|diff(erence)?|reward|return|neg")


def _has_word(metric: str, pattern: re.Pattern[str]) -> bool:
    return any(pattern.fullmatch(word.lower()) for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", metric))


def is_cost(metric: str) -> bool:
    return _has_word(metric, _COSTS) and not _has_word(metric, re.compile("neg"))


def is_share(metric: str) -> bool:
    return _has_word(metric, _SHARES)


def likely_range(metric: str, scores: Sequence[float]) -> tuple[float, float]:
    if min(scores) < 0:
        return -math.inf, math.inf
    low = -math.inf if _has_word(metric, _SIGNED) else 0.0
    if is_cost(metric):
        return low, math.inf
    if max(scores) <= 1:
        return low, 1.0
    if is_share(metric) and max(scores) <= 100:
        return low, 100.0
    return -math.inf, math.inf
