"""What `isolated` and the joblib backend share: a call's scratch folder, and its value or exception."""

from __future__ import annotations

import contextlib
import pickle
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

from foldrunner.core.scheduler.recovery import names_a_fault
from foldrunner.core.store.files import SCRATCH_PREFIX
from foldrunner.core.store.logs import last_lines
from foldrunner.core.store.records import OUT_OF_MEMORY
from foldrunner.core.store.states import TrialState
from foldrunner.errors import FoldrunnerError, TaskError, TrialFailed
from foldrunner.session.call_folder import CallFolder, Ended
from foldrunner.shipping import call_loader, returned
from foldrunner.shipping.call_loader import CallFiles, Effects


def new_scratch_folder(parent: str | None = None) -> CallFolder:
    return CallFolder(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=parent), is_scratch=True)


@contextlib.contextmanager
def scratch_folder() -> Iterator[CallFolder]:
    """Gives a folder that is removed afterwards, unless an error names a file in it."""
    scratch = new_scratch_folder()
    path, is_named = str(scratch.folder.path), False
    try:
        yield scratch
    except FoldrunnerError as error:
        is_named = path in str(error)
        raise
    finally:
        if not is_named:
            shutil.rmtree(path, ignore_errors=True)


def effects_of(state: TrialState) -> Effects:
    """Returns what a call did besides returning or raising. One that was killed did nothing."""
    assert state.latest
    try:
        effects: Effects = pickle.loads(CallFiles(state.latest).effects.read_bytes())
    except FileNotFoundError:
        return Effects()
    return effects


def value_of(name: str, ended: Ended, folder: CallFolder, *, names_lack_of_memory: bool) -> Any:
    """Returns a call's value, or raises its exception or a `TrialFailed`.

    Args:
        names_lack_of_memory: Running out of memory raises a `TrialFailed` with the diagnosis, whoever noticed it.
    """
    state = ended.state
    if state.latest is None or (ended.stopped and state.status != "done"):
        raise TrialFailed(f"{name} was not finished: {ended.stopped}.")
    file = state.folder.outcome_file(state.attempts)
    if state.status == "done":
        try:
            return returned.load(file)
        except Exception as error:
            raise TrialFailed(f"{name} is done, but its value in {file} cannot be loaded: {error!r}.") from None
    is_pruned = effects_of(state).is_pruned
    if is_pruned:
        folder.folder.drop([state.trial.id])
    own = _own_exception(state) if is_pruned or state.status == "error" or state.status in OUT_OF_MEMORY else None
    if isinstance(own, TaskError):  # its value cannot be pickled
        raise TrialFailed(f"{name}: {own}\nIts files stay. Log: {state.latest.log}")
    if own is not None and not (names_lack_of_memory and state.status in OUT_OF_MEMORY):
        raise own
    raise TrialFailed(_describe_failure(name, state)) from own


def _own_exception(state: TrialState) -> BaseException | None:
    try:
        error: object = returned.load(state.folder.outcome_file(state.attempts))
    except Exception:  # there is none, or its class cannot be rebuilt here
        return None
    if not isinstance(error, BaseException):
        return None
    if isinstance(error, SystemExit):  # its `code` is set by `__init__` alone
        error = SystemExit(*error.args)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename in (call_loader.__file__, contextlib.__file__):
        frames = frames.tb_next
    return error.with_traceback(frames)


def _describe_failure(name: str, state: TrialState) -> str:
    assert state.latest
    result = state.result
    lines = [f"{name}: {state.status}: {result.error}"]
    if result.diagnosis and (state.status in OUT_OF_MEMORY or names_a_fault(result.diagnosis)):
        lines.append(result.diagnosis)
    if state.status == "error" or not CallFiles(state.latest).shown.exists():  # then the log's end was not shown
        lines += [f"  | {line}" for line in last_lines(state.latest.log, 15)]
    return "\n".join([*lines, f"Log: {state.latest.log}"])
