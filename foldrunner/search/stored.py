"""What a search keeps in the run folder, and what a later call takes over: prunings, proposals and the objective."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace

from foldrunner.core.options.selecting import lacks_objective
from foldrunner.core.options.spelling import spell
from foldrunner.core.store import files
from foldrunner.core.store.attempts import DAMAGE
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import Manifest, Selection
from foldrunner.core.store.states import TrialState
from foldrunner.errors import FolderError


@dataclass(frozen=True)
class Pruning:
    """Why a config left a race: after a split, or at a step of it. If it is `behind` nobody, it gave NaN there."""

    behind: list[str]  # the configs that beat it
    split: str
    step: float | None = None
    code: str | None = None  # of the call that decided


@dataclass(frozen=True)
class RaceRecord:
    pruned: dict[str, Pruning]  # by config
    weighed_until: float  # the start of the latest trial whose curve has been judged to its end


def read_prunings(folder: RunFolder) -> dict[str, RaceRecord]:
    """By the name of the race. If the record is lost, so are only the decisions, and they are made again."""
    races = {}
    with contextlib.suppress(*DAMAGE):
        for name, race in files.read_json_if_sound(folder.prunings_file).items():
            pruned = {config: Pruning(**pruning) for config, pruning in race["pruned"].items()}
            races[name] = RaceRecord(pruned, race["weighed_until"])
    return races


def write_prunings(folder: RunFolder, races: Mapping[str, RaceRecord]) -> None:
    try:
        files.publish_json(folder.prunings_file, {name: asdict(race) for name, race in races.items()})
    except OSError as error:
        raise FolderError(f"Cannot write {folder.prunings_file}: {error.strerror}.") from None


def forget_prunings(folder: RunFolder) -> None:
    folder.prunings_file.unlink(missing_ok=True)


def with_earlier_selection(folder: RunFolder, old: Manifest, new: Manifest) -> Manifest:
    before, selection, configs = old.selection, new.selection, new.configs
    if selection.objective and (selection.objective, selection.mode) != (before.objective, before.mode):
        _refuse_if_steered(folder, before)
    if before.has_steered:
        selection = replace(selection, objective=before.objective, mode=before.mode, has_steered=True)
    if selection.search and _is_same_tpe_search(before, selection):
        proposals = {}
        for race, first in selection.proposals.items():
            proposals[race] = before.proposals.get(race, first)[: selection.search.n]
        proposed = {config for of_race in proposals.values() for config in of_race}
        known = {config.id: config for config in (*old.configs, *new.configs)}
        configs = [replace(config, requested=True) for config in known.values() if config.id in proposed]
        selection = replace(selection, proposals=proposals)
    asked = {None, *(config.id for config in configs)}
    races = {selection.race_for(split) for split in new.splits_of_winners()}
    chosen = {race: config for race, config in before.chosen.items() if race in races and config in asked}
    return replace(new, configs=configs, selection=replace(selection, chosen=chosen))


def _is_same_tpe_search(before: Selection, now: Selection) -> bool:
    if not (before.search and now.search and before.is_tpe and now.is_tpe):
        return False
    # As text, where 1 is neither 1.0 nor True.
    return json.dumps(before.search.space, sort_keys=True) == json.dumps(now.search.space, sort_keys=True)


def _refuse_if_steered(folder: RunFolder, before: Selection) -> None:
    has_pruned = any(record.pruned for record in read_prunings(folder).values())
    if before.objective and (before.has_steered or has_pruned):
        objective = spell("maximize" if before.mode == "max" else "minimize", before.objective)
        raise FolderError(
            f"In {folder.path}, {objective} has decided which configs were {'pruned' if has_pruned else 'proposed'}, "
            f"so another objective cannot choose fairly among them. Keep it, or pass another folder as {spell('out')}."
        )


def absent_objective(selection: Selection, states: Sequence[TrialState]) -> str | None:
    """The message for a run in which trials are done, and none has given the objective."""
    objective = selection.objective
    done = [state for state in states if state.status == "done" and state.trial.split.needs_metrics]
    metrics = dict.fromkeys(name for state in done for name in state.result.metrics)
    if not objective or not done or objective in metrics:
        return None
    option = spell("maximize" if selection.mode == "max" else "minimize")
    return f"In this run {lacks_objective(objective, metrics)}. Correct {option}, or have the task give that metric."
