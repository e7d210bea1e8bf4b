"""Says where an interval over folds is of little use, and what to use instead. The figures stay as they are.

It is a note beside the table and no warning, since nothing is wrong with such a run.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from foldrunner.errors import listing
from foldrunner.results.metric_names import likely_range

_ENOUGH_SPLITS = 5
_SEE = ": see pooled_score()"


def interval_note(metric: str, scores: Sequence[float], ci_low: float, ci_high: float) -> str | float:
    """NaN, as any missing value in a table, if there is nothing to say."""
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
    """For below a table of these rows of the summary."""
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
