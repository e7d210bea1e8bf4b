"""`debug`."""

from __future__ import annotations

import sys
from pathlib import Path

import typer

from foldrunner.cli.logs import choose_trial
from foldrunner.core.options.safe_text import printable
from foldrunner.core.options.units import format_metrics
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import FAILED, PREPARE
from foldrunner.core.store.states import TrialState, read_states
from foldrunner.errors import ArgumentError
from foldrunner.session.debugging import new_scratch_folder, repeat_stored_trial


def debug_trial(path: Path, wanted: str | None) -> None:
    folder = RunFolder(path)
    state = _choose(folder, wanted)
    scratch = new_scratch_folder()
    print(printable(f"Repeating {state.trial.describe()} in {scratch.path}"), file=sys.stderr)
    result = repeat_stored_trial(folder, state, scratch)
    if result.status != "done":
        print(printable(f"It ended as {result.status}: {result.error}"), file=sys.stderr)
        raise typer.Exit(1)
    print(printable(f"It is done, and the run stays as it was. {format_metrics(result.metrics)}"), file=sys.stderr)


def _choose(folder: RunFolder, wanted: str | None) -> TrialState:
    manifest = folder.manifest()
    trials = [PREPARE, *manifest.trials()] if manifest.prepare else manifest.trials()
    states = read_states(folder, manifest, only=trials)
    if wanted is None and not any(state.status in FAILED for state in states):
        raise ArgumentError(
            f"No trial of {folder.path} has failed. Name the one to repeat, as in: "
            f"foldrunner debug {folder.path} {trials[-1].id}"
        )
    return choose_trial(states, wanted)
