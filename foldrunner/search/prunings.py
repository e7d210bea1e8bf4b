"""The record of which configs were pruned, and why. It is written before a trial is stopped, and outlives the call."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from foldrunner.core.store import files
from foldrunner.core.store.attempts import DAMAGE
from foldrunner.core.store.folder import RunFolder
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
