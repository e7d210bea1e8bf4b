"""Draws the report's per-case scores: their spread, the extreme cases, their means by a column, and a forest plot.

A good mean can hide a few cases that fail outright, or one site on which the model does not work. The report is
made to be shared, so it shows no column of the data that the call has not named.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from foldrunner.core.store.case_table import CaseTable
from foldrunner.errors import ArgumentError, FoldrunnerError
from foldrunner.results.bootstrap import LEAST_UNITS
from foldrunner.results.external_sets import ExternalSet
from foldrunner.results.out_of_fold import MOST_ARRAY_BYTES, case_name, named_columns, named_numbers, read_repeats
from foldrunner.results.pooled_table import Scores, pooled_table
from foldrunner.results.pooling import Pool
from foldrunner.results.report.charts import Axis, drawable
from foldrunner.results.tables import Table
from foldrunner.results.view import RunView

_MOST_KEYS = 3
_MOST_CONFIGS = 8
_MOST_VALUES = 300_000  # read for one key
_MOST_LEVELS = 20  # of a column that was not asked for
_MOST_CASES_DRAWN = 5000  # beyond it, the bootstraps would hold up the end of every run
_MOST_ROWS = 300  # of a forest plot
_EXTREMES = 10
_LEFT, _RIGHT = 18, 362  # inside the template's 380 pixels


@dataclass(frozen=True)
class Spread:
    figures: dict[str, Any]  # a row of pooled_score()
    median: float
    whiskers: tuple[float, float] | None  # this and the rest in pixels
    quartiles: tuple[float, float, float] | None
    dots: list[float]


@dataclass(frozen=True)
class Breakdown:
    column: str
    levels: dict[Any, list[dict[str, Any]]]  # a row of pooled_score() per config


class ExtremeCase(NamedTuple):
    name: str
    levels: list[Any]  # its value in each column of the breakdowns
    scores: list[float]  # of each config


@dataclass(frozen=True)
class CaseScores:
    key: str
    configs: list[str]
    axis: Axis
    spreads: list[Spread]
    extremes: list[ExtremeCase]  # the worst, or those at both ends if the direction is unknown
    has_direction: bool
    breakdowns: list[Breakdown]
    caveats: list[str]


def case_scores(
    view: RunView, best_first: Sequence[str], by: str | None, sets: Sequence[ExternalSet]
) -> tuple[list[CaseScores], list[Scores]]:
    """Builds a section for each score that complete configs have saved per case, and its table for a forest plot."""
    complete = [config for config in best_first if len(view.done.get(config, ())) == len(view.by_config[config])]
    sections, tables = [], []
    if complete and view.manifest.data:
        values = sum(state.trial.split.val_size or 0 for state in view.by_config[complete[0]])
        configs = complete[: max(1, min(_MOST_CONFIGS, _MOST_VALUES // max(values, 1)))]
        try:
            for key, sources in _keys(view, configs[0], sets, any_name=by is not None).items():
                pools = [Pool(view, key, only=configs, external=source) for source in sources]
                scores = _pooled(view, key, [pool for pool in pools if pool.configs], bool(sets))
                if sources[0] is None and pools[0].configs:
                    sections.append(_section(view, pools[0], scores, by))
                if scores.baseline or sources != [None]:
                    tables.append(scores)
        except FoldrunnerError:  # a damaged file must not cost a run its report; pooled_score() names it
            if by is not None:
                raise
    if by is not None and not sections:
        raise ArgumentError(
            f"There is nothing to break down by {by!r}: no complete config has saved scores per case, "
            "as with trial.save_predictions([{'dice': 0.9}, ...])."
        )
    return sections, tables


def _keys(
    view: RunView, config: str, sets: Sequence[ExternalSet], any_name: bool
) -> dict[str, list[ExternalSet | None]]:
    """Picks the saved numbers that are named like a metric, each with the sets that have it. `None` is the run's data.

    A probability or a label has no worst case.
    """
    saved: dict[ExternalSet | None, list[Any]] = {}
    saved[None] = next(read_repeats(view.by_config[config][:1], MOST_ARRAY_BYTES)).values
    for one in sets:
        if one.per == "config":
            saved[one] = next((each.values for each in one.ensembles(MOST_ARRAY_BYTES) if each.values), [])
    found: dict[str, list[ExternalSet | None]] = {}
    for source, values in saved.items():
        for key in dict.fromkeys(key for value in values[:10] for key, _ in named_numbers(value)):
            found.setdefault(key, []).append(source)
    scores = [key for key in found if any(_is_named_like(key, metric) for metric in view.metric_names)]
    return {key: found[key] for key in (scores or (list(found) if any_name else []))[:_MOST_KEYS]}


def _is_named_like(key: str, metric: str) -> bool:
    """Says whether the key is the metric's name or whole words of it, as `dice` is of `val_dice`."""
    return re.search(rf"(?<![a-z]){re.escape(key.lower())}(?![a-z])", metric.lower()) is not None


def _has_intervals(pool: Pool) -> bool:
    return len(np.unique(pool.indices)) <= _MOST_CASES_DRAWN


def _pooled(view: RunView, key: str, pools: Sequence[Pool], has_sets: bool) -> Scores:
    """Scores the pools. The baseline is the config that the call gave first."""
    if not pools:
        return Scores(Table([], []), key)
    scored = [config for config in view.by_config if config in pools[0].configs]
    baseline = scored[0] if len(scored) > 1 else None
    drawn = all(map(_has_intervals, pools))
    table = pooled_table(view, [(pool, None) for pool in pools], baseline, has_sets=has_sets, with_intervals=drawn)
    return Scores(table, key, baseline)


def _section(view: RunView, pool: Pool, scores: Scores, by: str | None) -> CaseScores:
    cases = pool.numbers(pool.configs[0])[0]
    numbers = [pool.numbers(config)[1] for config in pool.configs]
    overall = {row["config"]: row for row in scores.table.rows if row.get("test") is None}
    axis = Axis([value for one in numbers for value in _ends(one)], _LEFT, _RIGHT)
    spreads = [_spread(overall[config], one, axis) for config, one in zip(pool.configs, numbers, strict=True)]

    columns = [by] if by is not None else _named_columns_with_few_values(view, pool.table)
    breakdowns = [_breakdown(view, pool, column) for column in columns]
    levels = [pool.values_of(column, "by") for column in columns]
    has_direction = scores.metric == view.selection.objective
    goodness = np.nan_to_num(numbers[0] * (view.selection.sign if has_direction else 1), nan=-np.inf)
    order = np.argsort(goodness, kind="stable").tolist()
    if not has_direction and len(order) > _EXTREMES:
        order = order[: _EXTREMES // 2] + order[-_EXTREMES // 2 :]
    extremes = []
    for position in order[:_EXTREMES]:
        index = int(cases[position])
        name, own = case_name(view, pool.table, index), [float(one[position]) for one in numbers]
        extremes.append(ExtremeCase(name, [values[index] for values in levels], own))
    return CaseScores(scores.metric, pool.configs, axis, spreads, extremes, has_direction, breakdowns, pool.caveats)


def _finite(numbers: Any) -> Any:
    return numbers[drawable(numbers)]


def _ends(numbers: Any) -> list[float]:
    finite = _finite(numbers)
    return [float(finite.min()), float(finite.max())] if finite.size else []


def _spread(figures: dict[str, Any], numbers: Any, axis: Axis) -> Spread:
    """Draws a box plot, with a dot for each case beyond one and a half boxes."""
    finite = _finite(numbers)
    if not finite.size:
        return Spread(figures, float("nan"), None, None, [])
    low, median, high = np.quantile(finite, [0.25, 0.5, 0.75]).tolist()
    is_near = (finite >= low - 1.5 * (high - low)) & (finite <= high + 1.5 * (high - low))
    whiskers = axis.at(float(finite[is_near].min())), axis.at(float(finite[is_near].max()))
    dots = sorted({round(axis.at(value)) for value in finite[~is_near].tolist()})
    return Spread(figures, median, whiskers, (axis.at(low), axis.at(median), axis.at(high)), list(map(float, dots)))


def _named_columns_with_few_values(view: RunView, table: CaseTable) -> list[str]:
    """Picks columns such as a site or a diagnosis. A column of groups is among them only if its groups are large."""
    columns = []
    for name in dict.fromkeys(named_columns(view, table).values()):
        values = table.columns[name]
        if 2 <= len(set(values)) <= min(_MOST_LEVELS, len(values) / LEAST_UNITS):
            columns.append(name)
    return columns


def _breakdown(view: RunView, pool: Pool, column: str) -> Breakdown:
    table = pooled_table(view, [(pool, column)], with_intervals=_has_intervals(pool))
    levels: dict[Any, list[dict[str, Any]]] = {}
    for config in pool.configs:
        for row in table.rows:
            if row["config"] == config:
                levels.setdefault(row[table.columns[1]], []).append(row)
    return Breakdown(column, levels)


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
        parts.setdefault(", ".join(dict.fromkeys(map(str, scores.part(row)))), []).append(mark)
    return Forest(scores, is_of_differences, axis, parts, len(shown) < len(rows))
