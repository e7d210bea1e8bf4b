"""Builds the tables of trials, of means and of reported values, and finds the configs that can be ranked.

The rows are plain values, so that the terminal, JSON and the report need no pandas.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from foldrunner.core.options.credentials import without_credentials
from foldrunner.core.store.attempts import AttemptFolder, inherited_reports
from foldrunner.core.store.case_table import read_fold_names
from foldrunner.core.store.records import Config, Report
from foldrunner.results.statistics import Estimate, estimate
from foldrunner.results.view import RunView

_TRIAL_COLUMNS = "trial config repeat fold status attempts seconds peak_gpu_bytes peak_ram_bytes error diagnosis dir"
_SUMMARY_COLUMNS = "config metric mean std ci_low ci_high done planned mixed pruned ci_note"
_ENOUGH_SPLITS = 5


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[dict[str, Any]]  # a row may lack a column


def param_columns(params: dict[str, Any]) -> dict[str, Any]:
    return {f"params.{name}": value for name, value in without_credentials(params).items()}


def trials_table(view: RunView) -> Table:
    fold_names = read_fold_names(view.folder)
    rows = [
        {
            "trial": state.trial.id,
            "config": state.trial.config.id,
            "repeat": state.trial.split.repeat,
            "fold": state.trial.split.fold,
            "fold_name": fold_names.get(state.trial.split.name),
            "stage": state.trial.split.stage,
            "inner_fold": state.trial.split.inner_fold,
            "status": state.status,
            "attempts": state.attempts,
            "seconds": state.result.seconds,
            "peak_gpu_bytes": state.result.peak_gpu_bytes,
            "peak_ram_bytes": state.result.peak_ram_bytes,
            "error": state.result.error and view.credentials.hide(state.result.error),
            "diagnosis": state.result.diagnosis,
            "mixed": state.trial.config.id in view.mixed,
            "dir": str(state.folder.work),
            "log": str(state.latest.log) if state.latest else None,
            **param_columns(state.params),
            **{f"metrics.{name}": value for name, value in state.result.metrics.items()},
        }
        for state in view.states
    ]
    columns = [*_TRIAL_COLUMNS.split(), "log", "mixed", "fold_name", "stage", "inner_fold"]
    metrics = dict.fromkeys(f"metrics.{name}" for state in view.states for name in state.result.metrics)
    return Table([*columns, *(f"params.{name}" for name in view.param_names), *metrics], rows)


def summary_table(view: RunView, metrics: Sequence[str] | None = None) -> Table:
    if metrics is None:
        metrics = view.metric_names
    rows = []
    for config in ranked_configs(view):
        for metric in metrics:
            done = view.done_with(config.id, metric)
            values = [state.result.metrics[metric] for state in done]
            figures = estimate(values, [state.trial.split for state in done], view.folds[config.id])
            rows.append(
                {
                    "config": config.id,
                    "metric": metric,
                    **{name: getattr(figures, name) for name in ("mean", "std", "ci_low", "ci_high")},
                    "ci_note": _interval_note(figures),
                    "done": len(done),
                    "planned": len(view.by_config[config.id]),
                    "mixed": config.id in view.mixed,
                    "pruned": config.id in view.pruned,
                    **param_columns(view.params(config)),
                }
            )
    params = [] if view.is_nested else [f"params.{name}" for name in view.param_names]
    return Table([*_SUMMARY_COLUMNS.split(), *params], rows)


def _interval_note(figures: Estimate) -> str | float:
    """Says why an interval is missing or of little use, or returns NaN, a table's missing value."""
    if figures.std == 0:
        return "the scores have no spread"
    if figures.std > 0 and figures.n < _ENOUGH_SPLITS:
        return f"rests on {figures.n} splits: see pooled_score()"
    return math.nan


def ranked_configs(view: RunView) -> list[Config]:
    """Orders the configs by the objective, first those that can be best. Without one, keeps the given order."""
    objective = view.selection.objective
    if objective is None or view.problem:
        return view.configs
    competing = set(view.competing())

    def rank(config: Config) -> tuple[bool, float, float]:
        values = [state.result.metrics[objective] for state in view.done_with(config.id, objective)]
        if not values or not math.isfinite(sum(values)):
            return True, 0, 0
        return config.id not in competing, -len(values), -view.selection.sign * math.fsum(values) / len(values)

    return sorted(view.configs, key=rank)


def competing_rows(view: RunView, rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keeps those of one metric's rows in the summary that can be best, in the order that decides a tie."""
    by_config = {row["config"]: row for row in rows}
    return [by_config[config] for config in view.competing() if math.isfinite(by_config[config]["mean"])]


def complete_rows(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keeps the summary's rows with a number from every split that their config was to run."""
    return [row for row in rows if row["done"] == row["planned"] and not math.isnan(row["mean"])]


def rankable_rows(view: RunView, rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keeps the complete rows that cover every split which any complete row covers.

    In a Hydra sweep, configs can have different folds, and one that ran only on an easy fold would win.
    """
    complete = complete_rows(rows)
    splits = {state.trial.split.name for row in complete for state in view.by_config[row["config"]]}
    return [row for row in complete if row["done"] == len(splits)]


def ranking(view: RunView, rows: Sequence[dict[str, Any]], metric: str) -> list[dict[str, Any]]:
    """Orders those of a metric's rows that can be best, the best first. Only the objective has a known direction."""
    if metric != view.selection.objective:
        return []
    return sorted(rankable_rows(view, competing_rows(view, rows)), key=lambda row: -view.selection.sign * row["mean"])


def joined_reports(attempt: AttemptFolder) -> Iterator[Report]:
    """Yields an attempt's reports, after those of the earlier attempts that it continues."""
    yield from inherited_reports(attempt)
    yield from attempt.reports()


def history_table(view: RunView) -> dict[str, list[Any]]:
    """Builds the table of reported values by column, as it can have millions of rows.

    If a metric was reported twice at a step, the last value counts.
    """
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
