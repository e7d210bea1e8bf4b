"""The life of a call in its own process: it is loaded, gets the caller's surroundings, and its outcome is stored.

`AttemptSpec.loader` names this module for the calls of `isolated` and of joblib.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from foldrunner.core.options.checks import is_instance
from foldrunner.core.store import files, mapped
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.records import AttemptSpec
from foldrunner.core.system import keep_appending, open_to_append
from foldrunner.core.trial.trial import Restart, Trial, current_trial
from foldrunner.shipping import as_called, call_leavings, lost_writes, returned
from foldrunner.shipping.as_called import join_call_as_a_script as join_call_as_a_script
from foldrunner.shipping.digest import secrets_in_environment
from foldrunner.shipping.draws import Drawn, DrawWatch, pickled_state
from foldrunner.shipping.surroundings import Surroundings


@dataclass(frozen=True)
class CallFiles:
    """Names the files by which a call and its caller talk."""

    attempt: AttemptFolder

    @property
    def surroundings(self) -> Path:
        return self.attempt.trial.path / "surroundings.pickle"

    @property
    def stdout(self) -> Path:
        """Apart from the log, so that the caller can print it to its own stdout. The caller adds it to the log."""
        return self.attempt.path / "stdout.log"

    @property
    def shown(self) -> Path:
        """The log's length as the function began, and as it raised. What lies between is the function's output."""
        return self.attempt.path / "shown.txt"

    @property
    def effects(self) -> Path:
        return self.attempt.path / "effects.pickle"

    @property
    def readers(self) -> Path:
        """Says which of the files that the call wrote were read after it, and by which line."""
        return self.attempt.path / "readers.json"


@dataclass
class Work:
    """A function with its arguments, and those of its objects whose changes the caller must hear of."""

    call: Callable[[], Any]
    generators: dict[str, Any] = field(default_factory=dict)  # that objects hold, by their paths
    places: list[lost_writes.Path] = field(default_factory=list)  # of the values that it may change


@dataclass
class Effects:
    """What a call has done besides returning or raising."""

    drawn: Drawn = field(default_factory=Drawn)
    generators: dict[str, bytes] = field(default_factory=dict)  # the new states of `Work.generators`
    changes: list[lost_writes.Change] = field(default_factory=list)
    is_pruned: bool = False


def load_task(folder: AttemptFolder, spec: AttemptSpec, around: contextlib.AbstractContextManager[None]) -> Any:
    surroundings: Surroundings = pickle.loads(CallFiles(folder).surroundings.read_bytes())
    with returned.storing_failure(current_trial(), secrets_in_environment().values()):
        if surroundings.is_mapped:
            work = Work(mapped.load(folder.trial.input_file))
        else:
            work = as_called.load_task(folder, spec, around)
    return functools.partial(_run, work, surroundings)


def _run(work: Work, surroundings: Surroundings, trial: Trial) -> None:
    surroundings.enter()
    call_leavings.watch(surroundings.spoiled)
    if not _is_first(trial):  # another rank
        work.call()
        return
    call_files = CallFiles(trial._folder)
    generators = {path: pickled_state(generator) for path, generator in work.generators.items()}
    changes = lost_writes.watch_changes(work.call, set(work.places))
    hidden = list(secrets_in_environment().values())
    draws = None if surroundings.generators is None else DrawWatch(surroundings.generators)
    effects = Effects()
    os.dup2(open_to_append(call_files.stdout), 1)
    keep_appending(2, call_files.attempt.log)
    _mark_log(call_files)
    try:
        with returned.storing_failure(trial, hidden):
            returned.store_outcome(trial, work.call(), hidden)
    except BaseException as error:
        if not _is_first(trial):  # a fork that has come back here too
            raise
        _mark_log(call_files)  # the traceback that follows is the caller's to print
        effects.is_pruned = is_instance(error, "optuna", "TrialPruned")
        if effects.is_pruned:
            raise Restart from None  # which ends the attempt without a failure
        raise
    else:
        effects.changes = changes()
    finally:
        if _is_first(trial):
            effects.drawn = draws.end() if draws else Drawn()
            states = {path: pickled_state(generator) for path, generator in work.generators.items()}
            effects.generators = dict(states.items() - generators.items())
            files.publish(call_files.effects, pickle.dumps(effects))


def _is_first(trial: Trial) -> bool:
    return os.getpid() == trial._result_writer


def _mark_log(call_files: CallFiles) -> None:
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.flush()
        with open(call_files.shown, "a") as file:
            print(call_files.attempt.log.stat().st_size, file=file)
