"""Guesses from a metric's name which way is better and what range it has, and notes intervals of little use.

A run knows the direction of its objective alone, so these are guesses, and they never change a figure. A poor interval
gets a note beside the table and no warning, since nothing is wrong with such a run.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from foldrunner.errors import listing

_COSTS = re.compile(
    r"\w*loss|err(or)?s?|r?mse|mae|mape|nll|ece|brier|perplexity|hd|hausdorff|ass?d|distance|seconds|time"
)
_SHARES = re.compile(r"dice|dsc|m?iou|jaccard|acc(uracy)?|au(ro|pr)?c|f|precision|recall|sensitivity|specificity|nsd")
_SIGNED = re.compile(r"r|mcc|kappa|corr(elation)?|pearson|spearman|bias|diff(erence)?|reward|return|neg")
_ENOUGH_SPLITS = 5
_SEE = ": see pooled_score()"


def _has_word(metric: str, pattern: re.Pattern[str]) -> bool:
    return any(pattern.fullmatch(word.lower()) for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", metric))


def is_cost(metric: str) -> bool:
    """Says whether the name suggests that lower is better, as `val_loss` does."""
    return _has_word(metric, _COSTS) and not _has_word(metric, re.compile("neg"))


def is_share(metric: str) -> bool:
    """Says whether the name suggests a fraction or a percentage, as `dice` does."""
    return _has_word(metric, _SHARES)


def likely_range(metric: str, scores: Sequence[float]) -> tuple[float, float]:
    """Guesses the lowest and highest value that the metric can take."""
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


def interval_note(metric: str, scores: Sequence[float], ci_low: float, ci_high: float) -> str | float:
    """Says why an interval is of little use. Returns NaN, a table's missing value, if the interval is sound."""
    if math.isnan(ci_low):
        return math.nan
    low, high = likely_range(metric, scores)
    faults = []
    if ci_low < low:
        faults.append(f"reaches below {low:g}")
    if ci_high > high:
        faults.append(f"reaches above {high:g}")
    if len(scores) < _ENOUGH_SPLITS:
        faults.append(f"rests on {len(scores)} splits")
    return ", ".join(faults) + _SEE if faults else math.nan


def note_on_intervals(rows: Sequence[dict[str, Any]]) -> str | None:
    """Sums up the notes in these rows of the summary, for a line below their table."""
    noted = [row for row in rows if isinstance(row["ci_note"], str)]
    if not noted:
        return None
    beyond = dict.fromkeys(row["metric"] for row in noted if row["ci_note"].startswith("reaches"))
    fewest = min(row["done"] for row in noted)
    sentences = []
    if beyond:
        sentences.append(f"Intervals of {listing(beyond, 4)} reach beyond what the metric can be.")
    if fewest < _ENOUGH_SPLITS:
        sentences.append(f"Intervals rest on as few as {fewest} splits.")
    return " ".join([*sentences, "pooled_score() gives one over the cases, from saved predictions."])
