"""The report's ranking: configs in order of their mean, with the interval and a dot per split to show the spread."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from foldrunner.results.report.charts import Axis, drawable
from foldrunner.results.tables import competing_rows, rankable_rows, summary_table
from foldrunner.results.view import RunView

_MOST_METRICS = 12
_MOST_ROWS = 1000  # over all metrics
_LEFT, _RIGHT = 18, 362  # inside the template's 380 pixels


@dataclass(frozen=True)
class RankedConfig:
    rank: int | None  # none for a config that `best` would pass over
    summary: dict[str, Any]
    dots: list[float]
    mean: float | None
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Ranking:
    metric: str
    lowest_first: bool
    order: list[str]  # all configs
    rows: list[RankedConfig]  # those shown
    axis: Axis


def rankings(view: RunView) -> list[Ranking]:
    by_metric = defaultdict(list)
    metrics = view.metric_names[:_MOST_METRICS]
    for row in summary_table(view, metrics).rows:
        by_metric[row["metric"]].append(row)
    return [_ranking(view, metric, rows, _MOST_ROWS // len(metrics)) for metric, rows in by_metric.items()]


def _ranking(view: RunView, metric: str, rows: list[dict[str, Any]], most: int) -> Ranking:
    lowest_first = view.is_lower_better(metric)
    rankable = rankable_rows(view, competing_rows(view, rows, metric))
    complete = sorted(rankable, key=lambda row: row["mean"], reverse=not lowest_first)
    ranked: list[tuple[int | None, dict[str, Any]]] = list(enumerate(complete, start=1))
    has_rank = {row["config"] for row in complete}
    unranked: list[tuple[int | None, dict[str, Any]]] = [(None, row) for row in rows if row["config"] not in has_rank]
    order = [row["config"] for _, row in ranked + unranked]
    if len(order) > most:
        unranked = unranked[: max(most // 5, most - len(ranked))]
        room = most - len(unranked)
        if len(ranked) > room:  # both ends, in case the guess at the direction is wrong
            ranked = ranked[: room - room // 5] + ranked[-(room // 5) :]
    shown, bounds, scores = [], [], []
    for rank, row in ranked + unranked:
        values = [state.result.metrics[metric] for state in view.having(row["config"], metric)]
        shown.append((rank, row, values))
        scores += values
        # The interval of a config that lacks most of its splits can be so wide that it would flatten the others.
        if rank or not ranked:
            bounds += [row["ci_low"], row["ci_high"]]
    axis = Axis(bounds + scores, _LEFT, _RIGHT)
    return Ranking(metric, lowest_first, order, [_placed(*config, axis) for config in shown], axis)


def _placed(rank: int | None, row: dict[str, Any], values: list[float], axis: Axis) -> RankedConfig:
    dots = sorted({axis.at(value) for value in values if drawable(value)})
    interval = None
    if drawable(row["ci_low"]) and drawable(row["ci_high"]):
        interval = max(axis.at(row["ci_low"]), 0), min(axis.at(row["ci_high"]), _LEFT + _RIGHT)
    return RankedConfig(rank, row, dots, axis.at(row["mean"]) if drawable(row["mean"]) else None, interval)
