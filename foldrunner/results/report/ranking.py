"""Draws the report's sections on configs: their ranking by each metric, and what a search tried, pruned and chose."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from foldrunner.core.options.units import format_number
from foldrunner.core.store.states import TrialState
from foldrunner.results.choices import mean_objective, pruning_note, racing_states, selected_table
from foldrunner.results.report.charts import Axis, drawable
from foldrunner.results.tables import ranking, summary_table
from foldrunner.results.view import RunView
from foldrunner.search.stored import Pruning, read_prunings

_MOST_METRICS = 12
_MOST_ROWS = 1000  # over all metrics
_LEFT, _RIGHT = 18, 362  # inside the template's 380 pixels
_MOST_PARAMETERS = 12
_MOST_DOTS = 1000
_MOST_PRUNED = 200
_MOST_TICKS = 6
_SCATTER_LEFT, _SCATTER_RIGHT, _TOP, _BOTTOM = 66, 372, 10, 164  # inside the template's 400 by 200 frame


@dataclass(frozen=True)
class RankedConfig:
    rank: int | None  # none without a direction, or for a config that `best` would pass over
    summary: dict[str, Any]
    dots: list[float]
    mean: float | None
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Ranking:
    metric: str
    order: list[str]  # all configs
    rows: list[RankedConfig]  # those shown
    axis: Axis


def rankings(view: RunView) -> list[Ranking]:
    """Shows each metric's means in the order of the objective, with the interval and a dot per split."""
    by_metric = defaultdict(list)
    metrics = view.metric_names[:_MOST_METRICS]
    for row in summary_table(view, metrics).rows:
        by_metric[row["metric"]].append(row)
    return [_ranking(view, metric, rows, _MOST_ROWS // len(metrics)) for metric, rows in by_metric.items()]


def _ranking(view: RunView, metric: str, rows: list[dict[str, Any]], most: int) -> Ranking:
    complete = ranking(view, rows, metric)
    ranked: list[tuple[int | None, dict[str, Any]]] = list(enumerate(complete, start=1))
    has_rank = {row["config"] for row in complete}
    unranked: list[tuple[int | None, dict[str, Any]]] = [(None, row) for row in rows if row["config"] not in has_rank]
    order = [row["config"] for _, row in ranked + unranked]
    if len(order) > most:
        unranked = unranked[: max(most // 5, most - len(ranked))]
        ranked = ranked[: most - len(unranked)]
    shown, bounds, scores = [], [], []
    has_complete = any(row["done"] == row["planned"] for row in rows)
    for rank, row in ranked + unranked:
        values = [state.result.metrics[metric] for state in view.done_with(row["config"], metric)]
        shown.append((rank, row, values))
        scores += values
        # The interval of a config that lacks most of its splits can be so wide that it would flatten the others.
        if row["done"] == row["planned"] or not has_complete:
            bounds += [row["ci_low"], row["ci_high"]]
    axis = Axis(bounds + scores, _LEFT, _RIGHT)
    return Ranking(metric, order, [_placed(*config, axis) for config in shown], axis)


def _placed(rank: int | None, row: dict[str, Any], values: list[float], axis: Axis) -> RankedConfig:
    dots = sorted({axis.at(value) for value in values if drawable(value)})
    interval = None
    if drawable(row["ci_low"]) and drawable(row["ci_high"]):
        interval = max(axis.at(row["ci_low"]), 0), min(axis.at(row["ci_high"]), _LEFT + _RIGHT)
    return RankedConfig(rank, row, dots, axis.at(row["mean"]) if drawable(row["mean"]) else None, interval)


@dataclass(frozen=True)
class Entrant:
    """One dot of the search's plots: a config, with its mean objective in one search."""

    params: dict[str, Any]
    mean: float
    style: str
    title: str


@dataclass(frozen=True)
class Scatter:
    parameter: str
    x_ticks: list[tuple[float, str]]
    y: Axis
    dots: list[tuple[float, float, Entrant]]


def search_section(view: RunView, colours: Mapping[str, str]) -> dict[str, Any] | None:
    """Plots the objective against each parameter, and lists what was pruned and chosen."""
    if not (view.selection.objective or view.refit):
        return None
    races = racing_states(view)
    entrants = [_entrant(view, states, colours) for configs in races.values() for states in configs.values()]
    entrants = [entrant for entrant in entrants if drawable(entrant.mean)][:_MOST_DOTS]
    charts = [_scatter(name, entrants) for name in view.param_names]
    pruned = []
    for race, record in read_prunings(view.folder).items():
        for config, pruning in record.pruned.items():
            states = races.get(race, {}).get(config, [])
            if any(state.status == "pruned" for state in states):
                pruned.append((view.names[config], *_when_and_why_pruned(view, pruning, states)))
    return {
        "charts": list(filter(None, charts))[:_MOST_PARAMETERS],
        "note": pruning_note(view),
        "pruned": pruned[:_MOST_PRUNED],
        "pruned_count": len(pruned),
        "selected": selected_table(view).rows if view.is_nested else [],
    }


def _entrant(view: RunView, states: list[TrialState], colours: Mapping[str, str]) -> Entrant:
    config, mean = states[0].trial.config, mean_objective(view, states)
    done = sum(state.status == "done" for state in states)
    style = f"c{colours.get(config.id, '')}" if done == len(states) else "c partial"
    title = f"{view.names[config.id][:200]}: {format_number(mean)} on {done} of {len(states)} splits"
    return Entrant(config.params, mean, style, title)


def _when_and_why_pruned(view: RunView, pruning: Pruning, states: list[TrialState]) -> tuple[str, str]:
    """Says when a config was pruned, and why."""
    splits = {state.trial.split.name: state.trial.split.describe() for state in states}
    split = splits.get(pruning.split, pruning.split)
    when = f"after {split}" if pruning.step is None else f"at step {pruning.step:g} of {split}"
    if not pruning.behind:
        return when, "it gave no number"
    return when, f"behind {view.names.get(pruning.behind[0], pruning.behind[0])}"


def _scatter(name: str, entrants: list[Entrant]) -> Scatter | None:
    """Plots the objective against one parameter, or returns `None` if the parameter never varies."""
    having = [entrant for entrant in entrants if name in entrant.params]
    values = [entrant.params[name] for entrant in having]
    levels = list(dict.fromkeys(map(repr, values)))
    if len(levels) < 2:
        return None
    if all(type(value) in (int, float) and drawable(value) for value in values):
        is_log = min(values) > 0 and max(values) / min(values) >= 30
        places = [math.log10(value) for value in values] if is_log else values
        x = Axis(places, _SCATTER_LEFT, _SCATTER_RIGHT)
        ticks = x.ticks(label=lambda power: f"{10**power:.2g}") if is_log else x.ticks()
    else:
        places = [levels.index(repr(value)) for value in values]
        x = Axis([-0.5, len(levels) - 0.5], _SCATTER_LEFT, _SCATTER_RIGHT)
        labelled = list(enumerate(levels))[:: math.ceil(len(levels) / _MOST_TICKS)]
        ticks = [(x.at(place), level.strip("'")[: 48 // len(labelled)]) for place, level in labelled]
    y = Axis([entrant.mean for entrant in having], _BOTTOM, _TOP)
    dots = [(x.at(place), y.at(entrant.mean), entrant) for place, entrant in zip(places, having, strict=True)]
    return Scatter(name, ticks, y, sorted(dots, key=lambda dot: "partial" not in dot[2].style))
