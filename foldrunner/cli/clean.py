"""The command `clean`: deletes the checkpoints of done and pruned trials, and the output of superseded attempts.

It goes by the names that foldrunner writes, so it never finds a result, a prediction or a task's own file.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from foldrunner.cli.json_output import print_json
from foldrunner.core.options import MIB
from foldrunner.core.options.units import format_size, plural
from foldrunner.core.store import files
from foldrunner.core.store.attempts import AttemptFolder, TrialFolder
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.states import read_states
from foldrunner.core.store.tracking import training_number
from foldrunner.core.system import quoted, retry_if_in_use
from foldrunner.errors import FolderError


def clean_run(path: Path, deletes: bool, as_json: bool) -> None:
    folder = RunFolder(path)
    found = clean(folder) if deletes else find_leftovers(folder)
    if as_json:
        by_kind = {kind: {str(file): size for file, size in sizes.items()} for kind, sizes in vars(found).items()}
        print_json({"deleted": deletes, **by_kind})
        return
    if not (found.checkpoints or found.superseded):
        print("There is nothing to clean.")
        return
    kinds = {"Checkpoints of done and pruned trials": found.checkpoints, "Superseded attempts": found.superseded}
    for kind, sizes in kinds.items():
        size = sum(sizes.values())
        amount = format_size(size) if size >= MIB else f"{size:,} bytes"
        print(f"{kind}: {amount} in {plural(len(sizes), 'file')}")
    if deletes:
        print("Deleted. Results, predictions and the task's own files are kept.")
        return
    if found.checkpoints:
        print("A checkpoint holds the only copy of a model unless the task has saved another in trial.dir.")
    when = "The run is still working. Once it has ended, delete them" if folder.has_writer() else "Delete them"
    print(f"{when} with: foldrunner clean {quoted(path)} --yes")


@dataclass
class Leftovers:
    """The files that a run no longer needs, each with its size in bytes."""

    checkpoints: dict[Path, int] = field(default_factory=dict)
    superseded: dict[Path, int] = field(default_factory=dict)


def find_leftovers(folder: RunFolder, *, as_writer: bool = False) -> Leftovers:
    found = Leftovers()
    manifest = folder.manifest()
    for state in read_states(folder, manifest, as_writer=as_writer):
        attempts = state.folder.attempts()
        if state.status == "pruned":  # should its config come back, it trains from the start
            found.checkpoints |= _sizes(_checkpoint_files(state.folder, state.folder.work))
        # With a later attempt, the checkpoint would be one to go on from.
        if state.status != "done" or state.latest is None or state.latest.number != attempts[-1].number:
            continue
        found.checkpoints |= _sizes(_checkpoint_files(state.folder, state.folder.work))
        continued = {attempt.number for attempt in state.latest.lineage()}  # their reports are its curve
        if manifest.task.kind == "command":  # it may have gone on from a checkpoint of its own, unseen
            continued.update(range(training_number(state.latest), state.attempts))
        for attempt in attempts:
            if attempt.number not in continued:
                found.superseded |= _sizes(_output_files(attempt))
    return found


def clean(folder: RunFolder) -> Leftovers:
    """Deletes the leftovers and returns them. Holds the folder meanwhile, so that no call can begin."""
    folder.manifest()
    _refuse_if(folder.has_writer(), folder)
    with folder.writing():
        _refuse_if(bool(folder.queue.live()), folder)
        found = find_leftovers(folder, as_writer=True)
        for path in (*found.checkpoints, *found.superseded):
            try:
                retry_if_in_use(path.unlink, missing_ok=True)
            except OSError as error:
                raise FolderError(f"Cannot delete {path}: {error.strerror}.") from None
    return found


def _refuse_if(is_working: bool, folder: RunFolder) -> None:
    if is_working:
        raise FolderError(
            f"{folder.path} is still working, so nothing is deleted. "
            f"Wait for it, or stop it with: foldrunner cancel {quoted(folder.path)}"
        )


def _checkpoint_files(trial: TrialFolder, directory: Path) -> Iterator[Path]:
    yield directory / trial.checkpoint.name
    yield files.draft_of(directory / trial.checkpoint.name)  # of a save that was killed
    yield from (directory / trial.trainer_saves.name).rglob("*")
    yield from directory.glob(".generators-*.foldrunner")


def _output_files(attempt: AttemptFolder) -> Iterator[Path]:
    """Lists an attempt's bulky files. Its spec, result and memory timeline stay, as the report draws on them."""
    yield from attempt.output_files()
    yield from _checkpoint_files(attempt.trial, attempt.path / attempt.trial.work.name)


def _sizes(paths: Iterable[Path]) -> dict[Path, int]:
    sizes = {}
    for path in paths:
        if path.is_file() and not path.is_symlink():
            sizes[path] = path.stat().st_size
    return sizes
