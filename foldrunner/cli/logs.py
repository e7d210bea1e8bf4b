"""`logs`."""

from __future__ import annotations

import shutil
import sys
import time
from pathlib import Path

from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.logs import last_lines
from foldrunner.core.store.records import FAILED, PREPARE
from foldrunner.core.store.states import TrialState, read_states
from foldrunner.errors import ArgumentError, FolderError, listing, suggest
from foldrunner.results.view import RunView


def choose_trial(states: list[TrialState], wanted: str | None) -> TrialState:
    if wanted is None:
        return min(states, key=lambda state: (state.status not in FAILED, state.status != "running", not state.latest))
    exact = [state for state in states if wanted == state.trial.id]
    matches = exact or [state for state in states if wanted in state.trial.id]
    if not matches:
        raise ArgumentError(f"There is no trial {wanted!r}. {suggest(wanted, (state.trial.id for state in states))}")
    matches = [state for state in matches if not state.trial.is_prepare] or matches  # its id ends in r0f0 too
    if len(matches) > 1:
        raise ArgumentError(f"{wanted!r} fits several trials: {listing(state.trial.id for state in matches)}.")
    return matches[0]


def _show_job_log(folder: RunFolder, state: TrialState, tail: int | None) -> None:
    """Of a trial without an attempt. Its job in a queue may have failed before it, as in a set-up line."""
    tasks = folder.queue.look([state.trial.id])
    log = tasks[-1].log() if tasks else None
    if log is None:
        raise ArgumentError(f"{state.trial.id} has not started, so it has no log.")
    print(f"{state.trial.describe()} has not started. The log of its {folder.queue.name} job: {log}", file=sys.stderr)
    print("\n".join(last_lines(log, tail, width=None)) if tail else log.read_text(errors="replace").rstrip())


def show_log(path: Path, trial: str | None, number: int | None, tail: int | None, follow: bool) -> None:
    folder = RunFolder(path)
    view = RunView(folder)
    prepared = read_states(folder, view.manifest, only=[PREPARE]) if view.manifest.prepare else []
    state = choose_trial(view.states + prepared, trial)
    if state.latest is None:
        _show_job_log(folder, state, tail)
        return
    attempt = state.latest if number is None else state.folder.attempt(number)
    if not attempt.exists:
        raise ArgumentError(f"{state.trial.id} has no attempt {number}; its latest is {state.attempts}.")
    if not attempt.log.is_file():
        raise FolderError(f"The log {attempt.log} has been removed.")
    print(f"{state.trial.describe()}: {attempt.log}", file=sys.stderr)
    with open(attempt.log, "rb") as log:
        if tail:
            log.seek(0, 2)
            print(*last_lines(attempt.log, tail, width=None), sep="\n", flush=True)
        while True:
            result = attempt.result()
            going_on = (
                follow and folder.has_writer() and attempt.number == state.attempts and not (result and result.code)
            )
            shutil.copyfileobj(log, sys.stdout.buffer)
            sys.stdout.buffer.flush()
            if not going_on:
                return
            time.sleep(0.2)
