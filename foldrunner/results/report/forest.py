"""Draws the report's forest plots: pooled scores on each set of cases, and their differences from a baseline."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from foldrunner.results.pooled_table import Scores
from foldrunner.results.report.charts import Axis, drawable

_LEFT, _RIGHT = 18, 362  # inside the template's 380 pixels
_MOST_ROWS = 300


@dataclass(frozen=True)
class Mark:
    """One row of a plot. `point` and `interval` are in pixels."""

    row: dict[str, Any]  # of pooled_score()
    value: float
    bounds: dict[str, float]
    point: float | None
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Forest:
    scores: Scores
    is_of_differences: bool
    axis: Axis
    parts: dict[str, list[Mark]]  # by the name of the cases
    is_cut: bool


def forests(scores: Scores) -> list[Forest]:
    """Plots the scores, and then the differences if there are any."""
    plots = [_forest(scores, "value", "ci_low", "ci_high")]
    if scores.is_compared:
        plots.append(_forest(scores, "difference", "difference_low", "difference_high"))
    return [plot for plot in plots if plot.parts]


def _forest(scores: Scores, value: str, low: str, high: str) -> Forest:
    is_of_differences = value == "difference"
    rows = [row for rows in scores.parts().values() for row in rows]
    if is_of_differences:
        rows = [row for row in rows if row["config"] != scores.baseline]
    shown = rows[:_MOST_ROWS]
    ends = [row[name] for row in shown for name in (value, low, high)]
    axis = Axis([*ends, 0.0] if is_of_differences else ends, _LEFT, _RIGHT)
    parts: dict[str, list[Mark]] = {}
    for row in shown:
        point = axis.at(row[value]) if drawable(row[value]) else None
        interval = (axis.at(row[low]), axis.at(row[high])) if drawable(row[low]) and drawable(row[high]) else None
        mark = Mark(row, row[value], {"ci_low": row[low], "ci_high": row[high]}, point, interval)
        parts.setdefault(", ".join(map(str, scores.part(row))), []).append(mark)
    return Forest(scores, is_of_differences, axis, parts, len(shown) < len(rows))
