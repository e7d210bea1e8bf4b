"""Where each trial of a run stands, worked out from the files alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from foldrunner.core.store.attempts import AttemptFolder, TrialFolder
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.queue import QueueTask
from foldrunner.core.store.records import FAILED, Manifest, Result, Status, TrialRef


@dataclass(frozen=True)
class TrialState:
    trial: TrialRef
    folder: TrialFolder
    result: Result  # of the latest attempt; an empty one while there is none
    latest: AttemptFolder | None = None
    replacement: TrialState | None = None  # of a done trial: the later try at it, which is not done

    @property
    def status(self) -> Status:
        return self.result.status

    @property
    def params(self) -> dict[str, Any]:
        """The parameters that were really used, after `on_oom`."""
        return self.trial.config.params | self.result.overrides

    @property
    def input_changed(self) -> bool:
        return self.latest is not None and self.result.input_digest != self.trial.input_digest

    @property
    def attempts(self) -> int:
        return self.latest.number if self.latest else 0


def read_states(
    folder: RunFolder,
    manifest: Manifest,
    *,
    as_writer: bool = False,
    only: Sequence[TrialRef] | None = None,
    last_attempts: bool = False,
) -> list[TrialState]:
    """Reads each trial's state. With `as_writer`, the caller holds the lock, so only a queue's tasks can be running.

    `last_attempts`: also where an earlier attempt's result counts again.
    """
    trials = manifest.trials() if only is None else only
    # Before the trials' files: a task that is seen to have ended has then written them all.
    tasks = {trial: task for task in folder.queue.tasks({trial.id for trial in trials}) for trial in task.trials}
    writer = {} if folder.queue.had_the_last_call() else folder.local_writer()
    live_writer = writer.get("id") if not as_writer and folder.is_locked() else None
    unstarted = Result("cancelled", error=writer["stopped"]) if writer.get("stopped") else Result("pending")
    dropped = folder.dropped()
    states = []
    for trial in trials:
        trial_folder = folder.trial(trial.id)
        latest = next(reversed(trial_folder.attempts()), None)
        task = tasks.get(trial.id)
        if task and _is_up_to(task, trial, latest):
            result = _result_in_task(task, trial, latest)
            if live_writer and result.status == "cancelled":
                result = replace(result, status="pending", error=None)
        elif latest is None and manifest.is_left_for_later(trial):
            result = Result("pending")
        else:
            result = _result_of(latest, live_writer, writer.get("diagnoses", {})) if latest else unstarted
        if trial.id in dropped:
            result = as_pruned(result)
        state = TrialState(trial, trial_folder, result, latest)
        current = latest.current_attempt() if latest and latest.number > 1 and not last_attempts else None
        states.append(as_of(state, current) if current else state)
    return states


def as_of(state: TrialState, attempt: AttemptFolder) -> TrialState:
    """Returns the trial as an earlier attempt left it."""
    folder = TrialFolder(state.folder.path, attempt if attempt.had_its_files_set_aside else None)
    return TrialState(state.trial, folder, _result_of(attempt, None, {}), attempt)


def earlier_states(state: TrialState) -> list[TrialState]:
    """Returns a state for each time that the trial's files were set aside for a fresh start, latest first."""
    earlier = [state.folder.attempt(number) for number in range(state.attempts - 1, 0, -1)]
    return [as_of(state, attempt) for attempt in earlier if attempt.had_its_files_set_aside]


def with_last_done_result(state: TrialState) -> TrialState:
    """Returns the trial's last done result, if the attempt that was to replace it has not succeeded."""
    if state.status not in ("done", "pruned"):
        candidates = earlier_states(state)
        if state.status == "pending" and state.latest:  # in a queue, its new attempt has not begun
            candidates.insert(0, as_of(state, state.latest))
        for earlier in candidates:
            if earlier.status == "done":
                return replace(earlier, replacement=state)
    return state


def as_pruned(result: Result) -> Result:
    """Marks the result of a dropped trial as pruned. Its attempt's own file mostly says `cancelled`."""
    return result if result.status in ("done", "running") else replace(result, status="pruned", error=None)


def _is_up_to(task: QueueTask, trial: TrialRef, latest: AttemptFolder | None) -> bool:
    """Whether the trial is still the queue task's, which ends once a later, local call has made an attempt."""
    if latest is None or latest.number < task.trials[trial.id]["attempt"]:
        return True
    spec = latest.spec_if_sound()
    return spec is None or spec.writer == task.writer


def _result_in_task(task: QueueTask, trial: TrialRef, latest: AttemptFolder | None) -> Result:
    ending = task.ending
    if latest and latest.number >= task.trials[trial.id]["attempt"]:
        if ending is None:
            result = _result_of(latest, task.writer, task.diagnoses())
            was_requeued = result.status == "running" and task.is_waiting
            return replace(result, status="pending") if was_requeued else result
        result = _result_of(latest, None, {})
        unfinished = result.status in ("pending", "cancelled")
        return replace(result, status=ending.status, error=ending.reason) if unfinished else result

    earlier = _result_of(latest, None, {}) if latest else Result("pending")
    if ending is None:
        return replace(earlier, status="pending", error=None, metrics={})
    # A trial that never started has run out of neither time nor memory.
    status = ending.status if ending.status in ("crashed", "error") else "cancelled"
    if earlier.status == "done" or (earlier.status in FAILED and status == "cancelled"):
        return earlier
    return replace(earlier, status=status, error=ending.reason)


def _result_of(attempt: AttemptFolder, live_writer: str | None, diagnoses: dict[str, str]) -> Result:
    result = attempt.result()
    if result is None or result.code is None:  # the parent has not closed this attempt
        spec = attempt.spec_if_sound()
        if spec and spec.writer == live_writer:
            result = Result("running", diagnosis=diagnoses.get(spec.trial.id))
        result = result or Result("cancelled", error="the run was killed while it was running")
        if spec:
            result = replace(result, code=spec.code, overrides=spec.overrides, input_digest=spec.trial.input_digest)
    if result.retry_reason or (live_writer and result.status == "cancelled"):
        return replace(result, status="pending", error=None)
    return result
