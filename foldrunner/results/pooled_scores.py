"""The scores over all out-of-fold predictions: each config's, by any column, and the best one's less its optimism.

A mean over five folds rests on five numbers. These rest on every case, or on every patient.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from foldrunner.errors import FoldrunnerError, listing
from foldrunner.results.bootstrap import Bootstrapped, Integers, corrected_best, intervals
from foldrunner.results.pooling import Pool
from foldrunner.results.tables import Table, param_columns
from foldrunner.results.view import RunView

_COLUMNS = ("value", "ci_low", "ci_high", "n", "n_groups", "dropped_draws")


@dataclass(frozen=True)
class ScoreOfBest:
    """`naive` is the best config's pooled score, and `value` what can be expected of a config chosen that way."""

    config: str
    params: dict[str, Any]
    naive: float
    value: float
    ci_low: float
    ci_high: float


def by_column(by: Any) -> str:
    """What the table calls the column of `by`."""
    name = by if isinstance(by, str) else getattr(by, "name", None)
    if not isinstance(name, str):
        return "by"
    return f"case.{name}" if name in ("config", *_COLUMNS) or name.startswith("params.") else name


def pooled_table(view: RunView, pool: Pool, by: Any = None, *, with_intervals: bool = True) -> Table:
    """Adds to the pool's doubts."""
    parts: list[tuple[Any, Integers]] = [(None, np.arange(len(pool.indices)))]
    by_columns = []
    if by is not None:
        parts = list(pool.parts(pool.values_of(by, "by"))) or parts
        by_columns = [by_column(by)]
    scored = [(level, _score_part(view, pool, rows, with_intervals)) for level, rows in parts]
    rows = []
    for config in view.configs:
        for level, scores in scored:
            figures = scores.get(config.id) or {**vars(Bootstrapped()), "n": 0, "n_groups": math.nan}
            levels = dict.fromkeys(by_columns, level)
            rows.append({"config": config.id, **levels, **figures, **param_columns(view.params(config))})
    undefined = [level for level, scores in scored if any(math.isnan(one["value"]) for one in scores.values())]
    if undefined and not pool.doubts:
        where = f" where {by_columns[0]} is {listing(map(repr, undefined))}" if by_columns else ""
        pool.doubts.append(f"The metric is undefined{where}, as an AUC is on cases of one class.")
    return Table(["config", *by_columns, *_COLUMNS, *(f"params.{name}" for name in view.param_names)], rows)


def _score_part(view: RunView, pool: Pool, rows: Integers, with_intervals: bool) -> dict[str, dict[str, Any]]:
    if not pool.configs:
        return {}
    scorer = pool.scorer(rows)
    if pool.knows_its_units and with_intervals:
        scores = intervals(scorer, view.manifest.seed)
    else:
        scores = [Bootstrapped(value) for value in scorer.plain_scores().tolist()]
    sizes = {
        "n": len(np.unique(pool.indices[rows])),
        "n_groups": math.nan if pool.table.groups is None else scorer.unit_count,
    }
    return {config: vars(score) | sizes for config, score in zip(pool.configs, scores, strict=True)}


def score_of_best(view: RunView, pool: Pool, mode: str) -> ScoreOfBest:
    if not pool.knows_its_units:
        raise FoldrunnerError(f"The correction has to draw whole groups. {pool.table.why_absent}")
    scorer, sign = pool.scorer(), 1 if mode == "max" else -1
    naive = scorer.plain_scores().tolist() if pool.configs else []
    competing = [position for position, value in enumerate(naive) if math.isfinite(value)]
    if not competing:
        raise FoldrunnerError(" ".join(["No config has a pooled score from every split.", *pool.doubts]))
    best = max(competing, key=lambda position: sign * naive[position])
    if len(competing) == 1:  # nothing was chosen
        corrected = intervals(scorer, view.manifest.seed)[best]
    else:
        corrected = corrected_best(scorer, competing, sign, view.manifest.seed)
    config = next(config for config in view.configs if config.id == pool.configs[best])
    return ScoreOfBest(
        config.id, view.params(config), naive[best], corrected.value, corrected.ci_low, corrected.ci_high
    )
