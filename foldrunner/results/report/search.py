"""The report's account of a search: the objective against each parameter, what was pruned, and what was chosen."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from foldrunner.core.options.units import format_number
from foldrunner.core.store.states import TrialState
from foldrunner.results.choices import mean_objective, pruning_note, racing_states, selected_table
from foldrunner.results.report.charts import Axis, drawable
from foldrunner.results.view import RunView
from foldrunner.search.prunings import Pruning, read_prunings

_MOST_PARAMETERS = 12
_MOST_DOTS = 1000
_MOST_PRUNED = 200
_MOST_TICKS = 6
_LEFT, _RIGHT, _TOP, _BOTTOM = 66, 372, 10, 164  # inside the template's 400 by 200 frame


@dataclass(frozen=True)
class Entrant:
    """A config in one race."""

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
                pruned.append((view.names[config], *_account(view, pruning, states)))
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


def _account(view: RunView, pruning: Pruning, states: list[TrialState]) -> tuple[str, str]:
    """When it was pruned, and why."""
    splits = {state.trial.split.name: state.trial.split.describe() for state in states}
    split = splits.get(pruning.split, pruning.split)
    when = f"after {split}" if pruning.step is None else f"at step {pruning.step:g} of {split}"
    if not pruning.behind:
        return when, "it gave no number"
    return when, f"behind {view.names.get(pruning.behind[0], pruning.behind[0])}"


def _scatter(name: str, entrants: list[Entrant]) -> Scatter | None:
    having = [entrant for entrant in entrants if name in entrant.params]
    values = [entrant.params[name] for entrant in having]
    levels = list(dict.fromkeys(map(repr, values)))
    if len(levels) < 2:
        return None
    if all(type(value) in (int, float) and drawable(value) for value in values):
        is_log = min(values) > 0 and max(values) / min(values) >= 30
        places = [math.log10(value) for value in values] if is_log else values
        x = Axis(places, _LEFT, _RIGHT)
        ticks = x.ticks(label=lambda power: f"{10**power:.2g}") if is_log else x.ticks()
    else:
        places = [levels.index(repr(value)) for value in values]
        x = Axis([-0.5, len(levels) - 0.5], _LEFT, _RIGHT)
        labelled = list(enumerate(levels))[:: math.ceil(len(levels) / _MOST_TICKS)]
        ticks = [(x.at(place), level.strip("'")[: 48 // len(labelled)]) for place, level in labelled]
    y = Axis([entrant.mean for entrant in having], _BOTTOM, _TOP)
    dots = [(x.at(place), y.at(entrant.mean), entrant) for place, entrant in zip(places, having, strict=True)]
    return Scatter(name, ticks, y, sorted(dots, key=lambda dot: "partial" not in dot[2].style))
