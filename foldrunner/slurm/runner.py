"""On the submitting host: turns work into job arrays, and then waits or leaves."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from foldrunner.core.options.run_options import Options
from foldrunner.core.options.spelling import spell
from foldrunner.core.options.units import plural
from foldrunner.core.run.executor import MoreWork, Outcome, Work
from foldrunner.core.scheduler.events import Observer
from foldrunner.core.store.folder import RunFolder, payloads_of
from foldrunner.core.store.records import PREPARE
from foldrunner.core.system.interpreter import python_running
from foldrunner.core.system.locks import FileLock
from foldrunner.core.system.signals import signals_deferred
from foldrunner.errors import FolderError, SlurmError
from foldrunner.slurm import batch_script, programs
from foldrunner.slurm.jobs import stored_job
from foldrunner.slurm.settings import Slurm
from foldrunner.slurm.stored import to_stored
from foldrunner.slurm.submissions import Ending, Submission, SubmissionFolder
from foldrunner.slurm.tasks import Task, tasks_of
from foldrunner.slurm.throttle import Throttle
from foldrunner.slurm.waiting import Follower

_ENTRY = "foldrunner.slurm.entry"
_Item = TypeVar("_Item")


@contextlib.contextmanager
def open_slurm(settings: Slurm, options: Options) -> Iterator[SlurmRunner]:
    if not settings.dry_run and programs.sbatch_path() is None:
        raise SlurmError("There is no sbatch on the PATH. Make the call on a login node, or run without SLURM.")
    yield SlurmRunner(settings, options)


@dataclass(frozen=True)
class SlurmRunner:
    settings: Slurm
    options: Options

    @property
    def most_at_once(self) -> int | None:
        return self.options.n_jobs

    def run(self, folder: RunFolder, lock: FileLock, work: Work, more: MoreWork, observer: Observer) -> Outcome:
        waits = self.settings.wait and not self.settings.dry_run
        follower = Follower(folder, work, observer, self.options.n_jobs)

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
            elif folder.queue.live():
                if self.options.n_jobs:
                    Throttle(self.options.n_jobs).fill_free_slots(tasks_of(folder).look())
                observer.remark(_how_to_follow(folder))
            return Outcome(detached=self.settings.dry_run or bool(work.jobs or folder.queue.live()))
        except KeyboardInterrupt:
            if folder.queue.live():
                observer.notice(_how_to_follow(folder))
            raise
        finally:
            observer.finished(waited=has_waited)

    def _submit(self, folder: RunFolder, work: Work, observer: Observer) -> None:
        tasks = tasks_of(folder)
        if "\\" in str(folder.path):
            raise FolderError(
                f"SLURM cannot write logs under {folder.path}, for its backslash. Pass another {spell('out')}."
            )
        try:
            tasks.write_settings(to_stored(self.settings))
        except OSError as error:
            raise FolderError(f"Cannot write the plan to {folder.path}: {error.strerror}.") from None
        if not work.jobs:
            return
        number, live = tasks.submissions.next_number(), tasks.live()
        record = self._divide(work)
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
            arrays.submit(tasks.submissions.add(number, record, manifest))
        submitted = plural(len(work.jobs), "trial") + (" and prepare" if work.prepare else "")
        noun = "job" if len(arrays.jobs) == 1 else "jobs"
        observer.remark(f"Submitted {submitted} to SLURM, as {noun} {', '.join(arrays.jobs)}.")

    def _divide(self, work: Work) -> Submission:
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
            tasks=[{job.trial.id: stored_job(job) for job in jobs} for jobs in tasks],
            arrays=arrays,
            trials_at_once=batch_script.trials_at_once(self.settings, self.options, len(work.jobs)),
            max_requeues=self.settings.max_requeues,
            warning_seconds=batch_script.warning_seconds(self.settings),
            code=work.manifest.code,
            payloads=payloads_of(work.manifest),
        )


def _in_pieces(items: list[_Item], size: int) -> list[list[_Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _command(name: str, folder: RunFolder) -> str:
    return shlex.join(["foldrunner", name, str(folder.path)])


def _how_to_follow(folder: RunFolder) -> str:
    look, wait, cancel = (_command(name, folder) for name in ("status", "resume", "cancel"))
    return f"The jobs go on without this process.\n  To look:   {look}\n  To wait:   {wait}\n  To cancel: {cancel}"


class _Arrays:
    """The arrays of one submission, in the order in which they go to sbatch."""

    def __init__(
        self, runner: SlurmRunner, folder: RunFolder, work: Work, record: Submission, number: int, live: list[Task]
    ) -> None:
        self.jobs: list[str] = []
        self._folder, self._work, self._record, self._number = folder, work, record, number
        self._setup, self._n_jobs = runner.settings.setup, runner.options.n_jobs
        self._asked = batch_script.request(runner.settings, runner.options, record.trials_at_once)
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
        argv = [*python_running(_ENTRY, sys.executable), str(self._folder.path), str(self._number), str(array)]
        return batch_script.batch_script(self._asked, self._setup, self._work.manifest.task.cwd, argv, span, after)

    def submit(self, submission: SubmissionFolder) -> None:
        for array in range(len(self._record.arrays)):
            try:
                job = programs.submit(
                    self.script(array), submission.array_folder(array), self._asked, self._record.cluster
                )
            except SlurmError as error:
                raise self._rejection(submission, array, error) from None
            self.jobs.append(job)
            with contextlib.suppress(OSError):  # the queue names it too
                submission.write_job(array, job)
        if stop := submission.stop():  # it came while some arrays were not yet there to cancel
            tasks_of(self._folder).stop(stop, only_pending=True)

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
