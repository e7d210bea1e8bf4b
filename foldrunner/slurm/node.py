"""Runs one array task on its node: the scheduler runs the task's trials, and the task then ends or is requeued.

Importing this module must start no thread, since that thread would swallow SLURM's warning signal.
"""

from __future__ import annotations

import contextlib
import os
import pkgutil
import signal
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from foldrunner.core.options.checks import spell
from foldrunner.core.options.run_options import Options
from foldrunner.core.options.units import plural
from foldrunner.core.scheduler.events import Observer, Observers
from foldrunner.core.scheduler.gpu_pool import GpuPool, open_pool
from foldrunner.core.scheduler.launch import Launcher
from foldrunner.core.scheduler.loop import Scheduler
from foldrunner.core.scheduler.parts import Parts
from foldrunner.core.scheduler.process_pool import ProcessPool
from foldrunner.core.scheduler.recovery import Job, next_job
from foldrunner.core.store.attempts import AttemptFolder, TrialFolder
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import PREPARE, Result, TrialRef
from foldrunner.core.store.states import read_states
from foldrunner.core.store.usage_files import InputStore
from foldrunner.core.system.locks import FileLock
from foldrunner.errors import FoldrunnerError, FoldrunnerWarning, SlurmError
from foldrunner.slurm import programs
from foldrunner.slurm.submissions import Ending, Stop, SubmissionFolder
from foldrunner.slurm.tasks import LATE_FILES_SECONDS, queue_of

_WARNED = "its SLURM job was near its time limit or preempted"
_REQUEUE_SECONDS = 10.0  # kept back from the time limit, to stop trials and ask for the requeue
_EARLY_WARNING_SECONDS = 60.0  # SLURM may warn this much sooner than it was asked to
_NEVER_ENOUGH = (
    "it had a whole SLURM job and saved nothing to go on from, so a requeue would only start it again. "
    "Resume with a longer --time, or save checkpoints"
)
_SIGNAL_SPREAD_SECONDS = 2.0  # SLURM signals a job's processes one after another, in no set order
_TERMINATED = 128 + signal.SIGTERM


@dataclass(frozen=True)
class NodeParts:
    """Holds what a node needs from the other packages."""

    scheduler: Parts
    log: Observer  # writes to stderr, which is the task's log
    publish_results: Callable[[RunFolder], None]


def main() -> None:
    """Runs the array task whose batch script started this process."""
    programs.block_warning_signal()
    parts_name, path, number, array = sys.argv[1:]
    own, queue = programs.OwnTask.from_environment(), queue_of(RunFolder(path))
    _wait_for(lambda: any(one.number == int(number) for one in queue.submissions()))
    submission = SubmissionFolder(queue.path / number)
    task = submission.record.arrays[int(array)][own.index]
    if task in submission.endings():
        print("This task was given up, and its trials may be another's by now. It runs nothing.")
        return
    parts = pkgutil.resolve_name(parts_name)()
    sys.exit(_Node(_TaskFolder(path, submission, task), own, parts).run())


def _wait_for(condition: Callable[[], bool]) -> None:
    """Waits for files that another host wrote, and gives up silently after a while."""
    deadline = time.monotonic() + LATE_FILES_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.5)


def _remaining_job(job: Job, folder: TrialFolder, options: Options) -> Job | None:
    """Returns what is left of a submitted job after the attempts made since. Retries and `on_oom` keep their count."""
    for attempt in folder.attempts():
        if attempt.number < job.attempt:
            continue
        job, result = replace(job, attempt=attempt.number), _closed(attempt)
        following = next_job(job, result, attempt.checkpoint_state(), options)
        if following is None and result.status != "cancelled":
            return None
        job = following or replace(job, attempt=job.attempt + 1, start_empty=False, restores=None)
    return job


def _closed(attempt: AttemptFolder) -> Result:
    """Completes the result of an attempt whose task was killed, so that it does not read as running again."""
    result = attempt.result() or Result("cancelled", error="its SLURM job was killed and requeued")
    if result.code is None and (spec := attempt.spec_if_sound()):
        result = replace(result, code=spec.code, overrides=spec.overrides, input_digest=spec.trial.input_digest)
        attempt.write_result(result)
    return result


class _TaskFolder(RunFolder):
    """Gives one of many schedulers the run folder, but sends the scheduler's state to the task's own file."""

    def __init__(self, path: str, submission: SubmissionFolder, task: int) -> None:
        super().__init__(path)
        self.notices: list[str] = []
        self._began = time.time()
        queue_of(self).as_task = True
        self.submission, self.task = submission, task

    def write_writer(self, state: dict[str, Any]) -> None:
        self.notices = list(dict.fromkeys([*self.notices, *state.get("notices", [])]))
        self.submission.write_state(self.task, state | {"notices": self.notices, "began": self._began})

    def cancel_requested(self, writer: str) -> bool:
        return False  # `_listen` checks for a request to stop, and passes on its reason


class _Endings(Observer):
    """Notes when and how attempts ended, since the end of the job may change what that means."""

    def __init__(self) -> None:
        self.seen: list[tuple[float, TrialRef, AttemptFolder, Result]] = []

    def ended(self, trial: TrialRef, attempt: AttemptFolder | None, result: Result, again: Job | None) -> None:
        if attempt:
            self.seen.append((time.monotonic(), trial, attempt, result))


class _Node:
    """Takes one array task from its start to its ending or requeue."""

    def __init__(self, folder: _TaskFolder, own: programs.OwnTask, parts: NodeParts) -> None:
        self._folder, self._submission, self._number = folder, folder.submission, folder.task
        self._own = own
        self._parts = parts
        self._queue = queue_of(folder)
        self._record = folder.submission.record
        self._given = self._record.tasks[folder.task]
        self._manifest = folder.submission.manifest()
        self._options = replace(Options(**self._manifest.options), n_jobs=self._record.trials_at_once)
        self._endings = _Endings()
        self._log = Observers([self._endings, parts.log])
        self._scheduler: Scheduler | None = None
        self._terminated: float | None = None
        self._was_warned = False
        self._is_at_time_limit = False

    def run(self) -> int:
        """Runs the trials, and returns the job's exit status."""
        signal.signal(signal.SIGTERM, self._on_terminate)
        self._folder.write_writer({})
        try:
            ending = self._work()
        except FoldrunnerError as error:
            ending = Ending("error", f"its SLURM job {self._own.id} could not run it: {error}")
            self._stop_others_for(ending.reason)
        if ending is None:  # SLURM requeues or ends the job, and readers learn which from the queue
            return _TERMINATED
        print(f"End of task {self._own.id}: {ending.reason}.", flush=True)
        self._end(ending)
        return int(ending.status in ("error", "timeout"))

    def _jobs(self) -> list[Job]:
        trials = {trial.id: trial for trial in (PREPARE, *self._manifest.trials())}
        dropped, jobs = self._folder.dropped(), []
        for trial, stored in self._given.items():
            job = _remaining_job(Job(trials[trial], **stored), self._folder.trial(trial), self._options)
            if job and trial not in dropped:
                jobs.append(job)
        return jobs

    def _work(self) -> Ending | None:
        jobs, requeues = self._jobs(), self._record.max_requeues
        if jobs and self._own.restarts > requeues:  # SLURM requeued it, unasked
            return self._out_of_requeues()
        if jobs and not self._submission.stop_request() and self._is_prepared():
            self._schedule(jobs)
        if stop := self._submission.stop_request():
            return Ending("cancelled", stop.reason)
        if not self._jobs():
            return Ending("cancelled", "its SLURM job has finished")
        if self._terminated is not None:
            return None
        stopped = self._scheduler.stopped if self._scheduler else None
        if stopped != _WARNED:
            return Ending("cancelled", stopped or "its SLURM job stopped")
        return self._out_of_requeues() if self._own.restarts >= requeues else self._requeue()

    def _is_prepared(self) -> bool:
        if self._manifest.prepare is None or PREPARE.id in self._given:
            return True

        def current() -> Result:
            return read_states(self._folder, self._manifest, as_writer=True, only=[PREPARE])[0].result

        _wait_for(lambda: self._terminated is not None or current().status not in ("pending", "running"))
        result = current()
        if result.status != "done" and self._terminated is None:
            self._stop_all(f"prepare failed: {result.error or result.status}")
        return result.status == "done"

    def _schedule(self, jobs: list[Job]) -> None:
        with contextlib.ExitStack() as stack:
            was_warned = stack.enter_context(programs.watching_for_warning())
            pool = self._open_pool(stack)
            no_lock = stack.enter_context(FileLock(Path(os.devnull)))  # the queue says who is alive
            writer = self._submission.writer(self._number)
            processes = stack.enter_context(contextlib.closing(ProcessPool(self._options.start_method)))
            parts = self._parts.scheduler
            launcher = Launcher(self._folder, self._manifest, self._options, writer, no_lock, processes, parts)
            self._scheduler = scheduler = Scheduler(launcher, pool, self._log)
            self._log.planned(self._manifest, [job.trial for job in jobs], [])
            self._log.began(self._folder.path, scheduler.describe_place())
            scheduler.submit(jobs)
            scheduler.run(lambda: self._listen(scheduler, was_warned))
        if self._terminated is not None:
            self._mark_killed_as_cancelled(self._terminated)
        elif scheduler.fatal and scheduler.stopped:
            self._stop_all(scheduler.stopped)
        elif scheduler.stopped == _WARNED and self._is_at_time_limit:
            self._time_out_if_nothing_was_gained()

    def _open_pool(self, stack: contextlib.ExitStack) -> GpuPool | None:
        with warnings.catch_warnings(record=True) as caught:  # nobody reads a node's stderr
            warnings.simplefilter("always", FoldrunnerWarning)
            pool = stack.enter_context(open_pool(self._options))
        self._folder.notices += [str(one.message) for one in caught if one.category is FoldrunnerWarning]
        if pool is None and self._options.gpus is None:
            self._folder.notices.append(
                "A job asked SLURM for a GPU, but found no NVIDIA card on its node. "
                f"Pass {spell('gpus', 0)} to ask for none, or {spell('gpus', 1)} to make this an error."
            )
        return pool

    # Being told to stop

    def _listen(self, scheduler: Scheduler, was_warned: Callable[[], bool]) -> None:
        stop = self._submission.stop_request()
        if stop or self._terminated is not None:
            scheduler.stop(stop.reason if stop else "its SLURM job was ended")
        elif not self._was_warned and was_warned():
            self._was_warned = True
            left = programs.seconds_left(self._own.id)
            if left is None:  # SIGTERM follows, and a requeue would undo a cancellation
                return
            is_near = left <= self._record.warning_seconds + _EARLY_WARNING_SECONDS
            self._is_at_time_limit = is_near and not programs.may_be_preempted(self._own.id)
            seconds = min(self._record.warning_seconds, max(left / 2, left - _REQUEUE_SECONDS))
            self._log.notice(f"SLURM will end this job. Trials stop at their next checkpoint, or in {seconds:.0f} s.")
            scheduler.drain(_WARNED, seconds)

    def _on_terminate(self, *_: object) -> None:
        self._terminated = self._terminated or time.monotonic()
        if self._scheduler:
            self._scheduler.stop("its SLURM job was ended")

    def _mark_killed_as_cancelled(self, terminated: float) -> None:
        """Marks as cancelled the attempts that died of SLURM's SIGTERM, which reaches the trials too."""
        for ended, trial, attempt, result in self._endings.seen:
            head_start = _SIGNAL_SPREAD_SECONDS if "SIGTERM" in (result.error or "") else 0
            if result.status in ("crashed", "error") and ended >= terminated - head_start:
                attempt.write_result(replace(result, status="cancelled", error="its SLURM job was ended"))
                self._log.notice(f"That was SLURM's doing, so {trial.id} does not count as failed.")

    def _time_out_if_nothing_was_gained(self) -> None:
        """Ends the trials that ran as `timeout`, if none finished or saved anything. They would do the same again."""
        seen = self._endings.seen
        if any(result.status != "cancelled" or self._may_have_saved(one, result) for _, _, one, result in seen):
            return
        for _, trial, attempt, result in seen:
            attempt.write_result(replace(result, status="timeout", error=_NEVER_ENOUGH))
            self._log.notice(f"{trial.id} ends as timeout: {_NEVER_ENOUGH}.")
        if {trial.id for _, trial, _, _ in seen} - {job.trial.id for job in self._jobs()}:  # no retry is left
            self._stop_others_for(_NEVER_ENOUGH)

    def _may_have_saved(self, attempt: AttemptFolder, result: Result) -> bool:
        """Says whether an attempt has files in its folder or wrote others. Only a Python's writes are seen."""
        is_unseen = not result.inputs or (self._manifest.task.kind == "command" and not attempt.events.values("python"))
        return is_unseen or attempt.trial.has_files or bool(InputStore(self._folder).read(result.inputs).written)

    def _stop_others_for(self, failure: str) -> None:
        if PREPARE.id in self._given:
            self._stop_all(f"prepare failed: {failure}")
        elif self._options.fail_fast:
            self._stop_all(f"fail_fast stopped the run when {next(iter(self._given))} failed")

    def _stop_all(self, reason: str) -> None:
        with contextlib.suppress(SlurmError):  # then waiting tasks start, find the request and end
            self._queue.stop(Stop(reason, fatal=True), only_pending=True)

    # Ending

    def _out_of_requeues(self) -> Ending:
        return Ending(
            "timeout",
            f"its SLURM job {self._own.id} reached its time limit or was preempted after "
            f"{plural(self._record.max_requeues, 'requeue')}. "
            f"Resume, with more {spell('time')}. A higher {spell('max_requeues')} helps only if it saves checkpoints",
        )

    def _requeue(self) -> Ending | None:
        print(f"Requeueing: {self._own.restarts + 1} of at most {self._record.max_requeues}.", flush=True)
        try:
            programs.requeue(self._own.id)
        except SlurmError as error:
            if self._terminated is None:  # else the requeue has ended scontrol itself
                return Ending("timeout", f"{_WARNED}, and could not be requeued: {error}")
        return None

    def _end(self, ending: Ending) -> None:
        last = {}  # of each trial, the number of the last attempt that this task has closed
        for trial, stored in self._given.items():
            for attempt in self._folder.trial(trial).attempts()[-1:]:
                result = attempt.result()
                if attempt.number >= stored["attempt"] and result and result.code:
                    last[trial] = attempt.number
        ending = replace(ending, attempts=last, notices=self._folder.notices, time=time.time())
        # Each task says that it ends before it checks for others, so at least one finds itself the last.
        self._submission.write_ending(self._number, replace(ending, wrapping_up=True), own=True)
        try:
            if n_jobs := self._folder.manifest().options.get("n_jobs"):  # the latest call's
                self._queue.fill_free_slots(n_jobs, self._queue.tasks())
            if self._is_last():
                self._parts.publish_results(self._folder)
        finally:
            self._submission.write_ending(self._number, ending, own=True)

    def _is_last(self) -> bool:
        """Says whether all other tasks have ended. Waits for late files of those that have left SLURM's queue."""

        def is_settled() -> bool:
            live = self._queue.live()
            others_go_on = any(task.queued and not task.queued.has_ended for task in live)
            return not live or others_go_on or bool(self._queue.queue_error())

        _wait_for(is_settled)
        return not self._queue.live()
