"""What trials reported as they trained, joined across restarts: one account for tables, charts and trackers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from foldrunner.core.store.attempts import AttemptFolder, inherited_reports
from foldrunner.core.store.records import Report
from foldrunner.results.tables import param_columns
from foldrunner.results.view import RunView


def joined_reports(attempt: AttemptFolder) -> Iterator[Report]:
    yield from inherited_reports(attempt)
    yield from attempt.reports()


def history_table(view: RunView) -> dict[str, list[Any]]:
    """By column, as it can have millions of rows. Of a metric that was reported twice at a step, the last counts."""
    names = ["trial", "config", "repeat", "fold", "step", "metric", "value", "stage", "inner_fold"]
    columns: dict[str, list[Any]] = {name: [] for name in [*names, *(f"params.{name}" for name in view.param_names)]}
    for state in view.states:
        points = {}
        for report in joined_reports(state.latest) if state.latest else ():
            for metric, value in report.metrics.items():
                points[report.step, metric] = value
        columns["step"] += [step for step, _ in points]
        columns["metric"] += [metric for _, metric in points]
        columns["value"] += points.values()
        trial = state.trial
        constant = {
            "trial": trial.id,
            "config": trial.config.id,
            "repeat": trial.split.repeat,
            "fold": trial.split.fold,
            "stage": trial.split.stage,
            "inner_fold": trial.split.inner_fold,
        }
        constant |= param_columns(dict.fromkeys(view.param_names, math.nan) | state.params)
        for name, shared in constant.items():
            columns[name] += [shared] * len(points)
    return columns
