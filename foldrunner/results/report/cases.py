"""Draws the report's per-case scores: their spread, the worst cases, and their means by site or another column.

A good mean can hide a few cases that fail outright, or one site on which the model does not work.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from foldrunner.core.store.case_table import CaseTable
from foldrunner.errors import ArgumentError, FoldrunnerError
from foldrunner.results.metric_names import is_cost, is_share
from foldrunner.results.out_of_fold import MOST_ARRAY_BYTES, case_name, named_numbers, read_repeats
from foldrunner.results.pooling import Pool, pooled_table
from foldrunner.results.report.charts import Axis, drawable
from foldrunner.results.view import RunView

_MOST_KEYS = 3
_MOST_CONFIGS = 8
_MOST_VALUES = 300_000  # read for one key
_MOST_COLUMNS = 4
_MOST_LEVELS = 20  # of a column that was not asked for
_MOST_CASES_DRAWN = 5000  # beyond it, the bootstraps would hold up the end of every run
_WORST = 10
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


class WorstCase(NamedTuple):
    position: int  # in the data
    name: str
    levels: list[Any]  # its value in each column of the breakdowns
    scores: list[float]  # of each config


@dataclass(frozen=True)
class CaseScores:
    key: str
    configs: list[str]
    axis: Axis
    spreads: list[Spread]
    worst: list[WorstCase]
    breakdowns: list[Breakdown]
    caveats: list[str]


def case_scores(view: RunView, best_first: Sequence[str], by: str | None) -> list[CaseScores]:
    """Builds a section for each score that complete configs have saved per case."""
    complete = [config for config in best_first if len(view.done.get(config, ())) == len(view.by_config[config])]
    found = []
    if complete and view.manifest.data:
        values = sum(state.trial.split.val_size or 0 for state in view.by_config[complete[0]])
        configs = complete[: max(1, min(_MOST_CONFIGS, _MOST_VALUES // max(values, 1)))]
        try:
            found = [_scores(view, Pool(view, key, only=configs), key, by) for key in _keys(view, configs[0])]
        except FoldrunnerError:  # a damaged file must not cost a run its report; pooled_score() names it
            if by is not None:
                raise
    if by is not None and not found:
        raise ArgumentError(
            f"There is nothing to break down by {by!r}: no complete config has saved scores per case, "
            "as with trial.save_predictions([{'dice': 0.9}, ...])."
        )
    return [scores for scores in found if scores.configs]


def _keys(view: RunView, config: str) -> list[str]:
    """Picks the saved numbers whose names suggest a score. A probability or a label has no worst case."""
    repeat = next(read_repeats(view.by_config[config][:1], MOST_ARRAY_BYTES))
    keys = dict.fromkeys(key for value in repeat.values[:10] for key, _ in named_numbers(value))
    return [key for key in keys if key in view.metric_names or is_cost(key) or is_share(key)][:_MOST_KEYS]


def _scores(view: RunView, pool: Pool, key: str, by: str | None) -> CaseScores:
    if not pool.configs:
        return CaseScores(key, [], Axis([], _LEFT, _RIGHT), [], [], [], [])
    cases = pool.numbers(pool.configs[0])[0]
    numbers = [pool.numbers(config)[1] for config in pool.configs]
    with_intervals = len(cases) <= _MOST_CASES_DRAWN
    overall = {row["config"]: row for row in pooled_table(view, pool, with_intervals=with_intervals).rows}
    axis = Axis([value for one in numbers for value in _ends(one)], _LEFT, _RIGHT)
    spreads = [_spread(overall[config], one, axis) for config, one in zip(pool.configs, numbers, strict=True)]

    columns = [by] if by is not None else _columns_with_few_values(pool.table)
    breakdowns = [_breakdown(view, pool, column, with_intervals) for column in columns]
    levels = [pool.values_of(column, "by") for column in columns]
    badness = np.nan_to_num(numbers[0] if view.is_lower_better(key) else -numbers[0], nan=np.inf)
    worst = []
    for position in np.argsort(-badness, kind="stable")[:_WORST]:
        index = int(cases[position])
        scores = [float(one[position]) for one in numbers]
        worst.append(WorstCase(index, case_name(pool.table, index), [values[index] for values in levels], scores))
    return CaseScores(key, pool.configs, axis, spreads, worst, breakdowns, pool.caveats)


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


def _columns_with_few_values(table: CaseTable) -> list[str]:
    """Finds columns such as a site or a diagnosis. Texts come before numbers, which are more often features."""
    columns = []
    for name, values in table.columns.items():
        distinct = set(values)
        has_fractions = any(isinstance(value, float) and value % 1 for value in distinct)
        if 2 <= len(distinct) <= min(_MOST_LEVELS, len(values) / 2) and not has_fractions and name not in table.naming:
            columns.append(name)
    columns.sort(key=lambda name: (name.lower() != "site", not isinstance(table.columns[name][0], str)))
    return columns[:_MOST_COLUMNS]


def _breakdown(view: RunView, pool: Pool, column: str, with_intervals: bool) -> Breakdown:
    table = pooled_table(view, pool, column, with_intervals=with_intervals)
    levels: dict[Any, list[dict[str, Any]]] = {}
    for config in pool.configs:
        for row in table.rows:
            if row["config"] == config:
                levels.setdefault(row[table.columns[1]], []).append(row)
    return Breakdown(column, levels)
