"""Submits a call's trials as job arrays, and then waits for them or leaves. Runs on the login node."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from foldrunner.core.options.checks import spell
from foldrunner.core.options.run_options import Options
from foldrunner.core.options.units import plural
from foldrunner.core.run.executor import MoreWork, Outcome, Work
from foldrunner.core.scheduler.events import Observer, Running
from foldrunner.core.scheduler.recovery import Job
from foldrunner.core.store.folder import RunFolder, payloads_of
from foldrunner.core.store.records import PREPARE, TrialRef
from foldrunner.core.store.states import TrialState, read_states
from foldrunner.core.system.interpreter import python_running
from foldrunner.core.system.locks import FileLock
from foldrunner.core.system.signals import signals_deferred
from foldrunner.errors import FolderError, SlurmError
from foldrunner.slurm import batch_script, programs
from foldrunner.slurm.settings import Slurm, to_stored
from foldrunner.slurm.submissions import Ending, Stop, Submission, SubmissionFolder
from foldrunner.slurm.tasks import ArrayTask, queue_of

_FIRST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.2, 2.0
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class SlurmRunner:
    """Implements the core's `Runner` for SLURM."""

    settings: Slurm
    options: Options
    node_parts: str  # the `module:function` that gives a node its `NodeParts`
    secrets: Mapping[str, str] = field(repr=False)  # variable names, by the values that must not be stored

    def __post_init__(self) -> None:
        if not self.settings.dry_run and programs.sbatch_path() is None:
            raise SlurmError("There is no sbatch on the PATH. Make the call on a login node, or run without SLURM.")

    @property
    def most_at_once(self) -> int | None:
        return self.options.n_jobs

    def run(self, folder: RunFolder, lock: FileLock, work: Work, more: MoreWork, observer: Observer) -> Outcome:
        waits = self.settings.wait and not self.settings.dry_run
        queue, follower = queue_of(folder), _Follower(folder, work, observer, self.options.n_jobs)

        def take(further: Work | None) -> None:
            while further:
                follower.expect(further)
                self._submit(folder, further, observer)
                further = more()
            if waits and not folder.lock_was_released:
                folder.release_lock(lock)

        observer.began(folder.path, None)
        has_waited = False
        try:
            take(work)
            if waits:
                outcome = follower.wait(lambda: take(more()))
                has_waited = True
                return outcome
            if self.settings.dry_run:
                observer.remark(f"Dry run: nothing was submitted. To submit: {_command('resume', folder)}")
            elif queue.live():
                if self.options.n_jobs:
                    queue.fill_free_slots(self.options.n_jobs, queue.tasks())
                observer.remark(_how_to_follow(folder))
            return Outcome(detached=self.settings.dry_run or bool(work.jobs or queue.live()))
        except KeyboardInterrupt:
            if queue.live():
                observer.notice(_how_to_follow(folder))
            raise
        finally:
            if not has_waited:
                queue.detach()
            observer.finished(waited=has_waited)

    def _submit(self, folder: RunFolder, work: Work, observer: Observer) -> None:
        queue = queue_of(folder)
        if "\\" in str(folder.path):
            raise FolderError(
                f"SLURM cannot write logs under {folder.path}, for its backslash. Pass another {spell('out')}."
            )
        try:
            queue.write_settings(to_stored(self.settings, self.secrets))
        except OSError as error:
            raise FolderError(f"Cannot write the plan to {folder.path}: {error.strerror}.") from None
        if not work.jobs:
            return
        number = max((one.number for one in queue.submissions()), default=0) + 1
        live, record = queue.live(), self._divide(work)
        taken = {trial for task in live for trial in task.trials}
        if any(job.trial.id in taken for job in work.all_jobs):
            raise FolderError(f"Another call has just submitted to {folder.path}. Make this one again to attach.")
        arrays = _Arrays(self, folder, work, record, number, live)
        if self.settings.dry_run:
            for array in range(len(record.arrays)):
                print(arrays.script(array), flush=True)
                arrays.jobs.append(f"JOB{array + 1}")
            return
        used = {job.trial.config.id for job in work.jobs}
        manifest = replace(work.manifest, configs=[one for one in work.manifest.configs if one.id in used])
        with signals_deferred(lambda: None):
            arrays.submit(SubmissionFolder.create(queue.path / str(number), record, manifest))
        submitted = plural(len(work.jobs), "trial") + (" and prepare" if work.prepare else "")
        noun = "job" if len(arrays.jobs) == 1 else "jobs"
        observer.remark(f"Submitted {submitted} to SLURM, as {noun} {', '.join(arrays.jobs)}.")

    def _divide(self, work: Work) -> Submission:
        """Divides the trials among tasks, and the tasks among arrays."""
        cluster = batch_script.cluster_of(self.settings)
        site = programs.site(cluster)
        tasks = _in_pieces(work.jobs, self.settings.trials_per_job)
        if work.prepare:  # in an array of its own, for which the others wait
            tasks.insert(0, [work.prepare])
            arrays = [[0], *_in_pieces(list(range(1, len(tasks))), site.largest_array)]
        else:
            arrays = _in_pieces(list(range(len(tasks))), site.largest_array)
        return Submission(
            token=os.urandom(6).hex(),
            user=programs.own_user(),
            cluster=cluster,
            site=site.name,
            tasks=[{job.trial.id: _stored(job) for job in jobs} for jobs in tasks],
            arrays=arrays,
            trials_at_once=batch_script.trials_at_once(self.settings, self.options, len(work.jobs)),
            max_requeues=self.settings.max_requeues,
            warning_seconds=batch_script.warning_seconds(self.settings),
            code=work.manifest.code,
            payloads=payloads_of(work.manifest),
        )


def _stored(job: Job) -> dict[str, Any]:
    return {name: value for name, value in vars(job).items() if name != "trial"}


def _in_pieces(items: list[_Item], size: int) -> list[list[_Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _command(name: str, folder: RunFolder) -> str:
    return shlex.join(["foldrunner", name, str(folder.path)])


def _how_to_follow(folder: RunFolder) -> str:
    status, wait, cancel = (_command(name, folder) for name in ("status", "resume", "cancel"))
    return f"The jobs go on without this process.\n  To check:  {status}\n  To wait:   {wait}\n  To cancel: {cancel}"


class _Arrays:
    """Writes the scripts of one submission's arrays, and hands them to sbatch in order."""

    def __init__(
        self, runner: SlurmRunner, folder: RunFolder, work: Work, record: Submission, number: int, live: list[ArrayTask]
    ) -> None:
        self.jobs: list[str] = []
        self._runner = runner
        self._folder = folder
        self._work = work
        self._record = record
        self._number = number
        self._n_jobs = runner.options.n_jobs
        self._request = batch_script.request(runner.settings, runner.options, record.trials_at_once, folder.path.name)
        # SLURM throttles one array only, so under n_jobs each array waits for all before it.
        self._earlier = sorted({task.job for task in live if task.job and (self._n_jobs or PREPARE.id in task.trials)})

    def script(self, array: int) -> str:
        span = f"0-{len(self._record.arrays[array]) - 1}"
        if self._n_jobs:
            span += f"%{self._n_jobs // self._record.trials_at_once}"
        after = list(self._earlier)
        if self._n_jobs:
            after += self.jobs
        elif self._work.prepare:
            after += self.jobs[:1]
        arguments = [self._runner.node_parts, str(self._folder.path), str(self._number), str(array)]
        argv = [*python_running("foldrunner.slurm.node", sys.executable), *arguments]
        cwd = self._work.manifest.task.cwd
        return batch_script.script(self._request, self._runner.settings.setup, cwd, argv, span, after)

    def submit(self, submission: SubmissionFolder) -> None:
        for array in range(len(self._record.arrays)):
            try:
                job = programs.submit(
                    self.script(array), submission.array_folder(array), self._request, self._record.cluster
                )
            except SlurmError as error:
                raise self._rejection(submission, array, error) from None
            self.jobs.append(job)
            with contextlib.suppress(OSError):  # the queue names it too
                submission.write_job(array, job)
        if stop := submission.stop_request():  # the request came while some arrays were not yet there to cancel
            queue_of(self._folder).stop(stop, only_pending=True)

    def _rejection(self, submission: SubmissionFolder, array: int, error: SlurmError) -> SlurmError:
        # With an ending a task runs nothing, should sbatch have lost only the reply.
        for tasks in self._record.arrays[array:]:
            for task in tasks:
                submission.write_ending(task, Ending("cancelled", f"SLURM rejected its job: {error}"), own=False)
        accepted = f"Those accepted before it go on: {', '.join(self.jobs)}. " if self.jobs else ""
        advice = ""
        if programs.may_be_submit_limit(error):
            advice = (
                f"This call needs {plural(len(self._record.tasks), 'job')}. Each task of an array counts towards a "
                f"limit such as MaxSubmitJobs, even while {spell('n_jobs')} holds it back. If that is the limit, "
                f"raise {spell('trials_per_job')}, and the time with it, or wait for your other jobs to end.\n"
            )
        return SlurmError(
            f"SLURM rejected the job.\n{error}\n{advice}{accepted}Nothing is lost: correct the call and make it again, "
            f"or pass the change to: {_command('resume', self._folder)}"
        )


class _Follower:
    """Waits for a run's tasks, and turns what their files show into events."""

    def __init__(self, folder: RunFolder, work: Work, observer: Observer, n_jobs: int | None) -> None:
        self._folder = folder
        self._queue = queue_of(folder)
        self._manifest = work.manifest
        self._observer = observer
        self._open: dict[str, TrialRef] = {}  # the trials that are yet to end
        self._seen_running: dict[str, Running] = {}
        self._submissions: set[SubmissionFolder] = set()
        self._notices: set[str] = set()
        self._withdrawn: set[str] = set()
        self._cancelled: Stop | None = None  # by the user's own scancel
        self._n_jobs = n_jobs
        self._has_new_work = False

    def expect(self, work: Work) -> None:
        self._manifest, self._has_new_work = work.manifest, True
        attached = [state.trial for state in work.kept if state.status == "pending"]
        for trial in [job.trial for job in work.all_jobs] + attached:
            self._open[trial.id] = trial
        if attached:
            self._observer.remark(
                f"Attached to {plural(len(attached), 'trial')} that SLURM already has. "
                "Submitted jobs keep their old settings; to change those, cancel the run first."
            )

    def wait(self, take_more: Callable[[], None]) -> Outcome:
        """Returns once no task of the folder is left. Each round reads files; squeue is asked more rarely."""
        pause = _FIRST_POLL_SECONDS
        while True:
            tasks, open_before = self._queue.tasks(), len(self._open)
            self._follow(tasks)
            if self._n_jobs:
                self._queue.fill_free_slots(self._n_jobs, tasks, self._withdrawn)
            some_ended, self._has_new_work = len(self._open) < open_before, False
            if self._first_stop() is None:  # else the source would answer the cancelled trials with new ones
                take_more()
            if not self._has_new_work and all(task.ending for task in tasks):
                break
            pause = _FIRST_POLL_SECONDS if some_ended or self._has_new_work else min(1.5 * pause, _SLOWEST_POLL_SECONDS)
            time.sleep(pause)
        first = self._first_stop()
        outcome = Outcome(first.reason, first.fatal) if first else Outcome()
        outcome.tell_of_a_stop(self._observer, self._folder)
        return outcome

    def _first_stop(self) -> Stop | None:
        stops = [submission.stop_request() for submission in self._submissions]
        return min(filter(None, stops), key=lambda stop: stop.time, default=self._cancelled)

    def _follow(self, tasks: Sequence[ArrayTask]) -> None:
        dropped = self._folder.dropped()
        self._withdraw(tasks, dropped)
        owners = {trial: task for task in tasks for trial in task.trials if trial in self._open}
        self._submissions.update(task.submission for task in owners.values())
        started = {submission: submission.started() for submission in self._submissions}
        may_have_changed = []
        for trial, task in owners.items():
            if task.ending or task.number in started[task.submission]:
                may_have_changed.append(self._open[trial])
        running = []
        for state in read_states(self._folder, self._manifest, as_writer=True, only=may_have_changed):
            if state.status == "running":
                running += self._as_running(state)
            elif _is_final(state, owners[state.trial.id], state.trial.id in dropped):
                ending = owners[state.trial.id].ending
                if ending and ending.by_scancel and state.trial.id not in dropped:
                    self._cancelled = Stop(ending.reason)
                del self._open[state.trial.id]
                self._seen_running.pop(state.trial.id, None)
                self._observer.ended(state.trial, state.latest, state.result, None)
        writer = self._queue.as_writer(tasks) if self._submissions else {}
        for notice in writer.get("notices", []):
            if notice not in self._notices:
                self._notices.add(notice)
                self._observer.notice(notice)
        self._observer.tick(running, len(self._open) - len(running), writer.get("waiting_for"))

    def _as_running(self, state: TrialState) -> list[Running]:
        """Describes a running trial. The list is empty until the attempt's spec has arrived from the node."""
        spec = state.latest.spec_if_sound() if state.latest else None
        if state.latest is None or spec is None:
            return []
        before = self._seen_running.get(state.trial.id)
        if before is None or before.attempt.number != spec.number:
            self._observer.started(state.trial, state.latest)
        now = Running(state.trial, state.latest, max(0.0, time.time() - spec.started), other_host=spec.host)
        self._seen_running[state.trial.id] = now
        return [now]

    def _withdraw(self, tasks: Sequence[ArrayTask], dropped: set[str]) -> None:
        """Cancels waiting tasks whose trials were all dropped. A task that starts finds its dropped trials itself."""
        for task in tasks:
            if task.is_waiting and task.trials.keys() <= dropped and task.id not in self._withdrawn:
                self._withdrawn.add(task.id)
                self._queue.withdraw(task)


def _is_final(state: TrialState, task: ArrayTask, is_dropped: bool) -> bool:
    """Says whether a trial's status will stay. While its task lives, a failure may yet be retried or excused."""
    if state.status == "done":
        return True
    if task.ending:
        return state.status != "pending"
    # Until the task has ended an attempt of a dropped trial, it may not have heard, and may yet finish it.
    return is_dropped and state.attempts >= task.trials[state.trial.id]["attempt"]
