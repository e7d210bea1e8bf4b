"""Runs the scheduler in this process, on this machine."""

from __future__ import annotations

import contextlib
import socket
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from foldrunner.core.options.run_options import Options
from foldrunner.core.run.executor import MoreWork, Outcome, Work
from foldrunner.core.scheduler.events import Observer
from foldrunner.core.scheduler.gpu_pool import GpuPool, open_pool
from foldrunner.core.scheduler.launch import Launcher
from foldrunner.core.scheduler.loop import Scheduler, most_at_once
from foldrunner.core.scheduler.parts import Parts
from foldrunner.core.scheduler.process_pool import ProcessPool
from foldrunner.core.scheduler.recovery import Job
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import ATTEMPT_VARIABLE
from foldrunner.core.system.ending import end_survivors
from foldrunner.core.system.locks import FileLock, is_held
from foldrunner.core.system.signals import signals_deferred
from foldrunner.errors import FolderError


@contextlib.contextmanager
def open_local(options: Options, parts: Parts, processes: ProcessPool | None = None) -> Iterator[LocalRunner]:
    processes = processes or ProcessPool(options.start_method)
    with open_pool(options) as pool, contextlib.closing(processes):
        yield LocalRunner(options, pool, processes, parts)


@dataclass(frozen=True)
class LocalRunner:
    options: Options
    pool: GpuPool | None
    processes: ProcessPool
    parts: Parts
    writer: str | None = None  # given to runners that work on one folder side by side
    beside: int = 1  # how many of those may run a trial at once

    @property
    def most_at_once(self) -> int | None:
        return most_at_once(self.options, self.pool)

    def run(self, folder: RunFolder, lock: FileLock, work: Work, more: MoreWork, observer: Observer) -> Outcome:
        writer = self.writer or uuid.uuid4().hex
        launcher = Launcher(folder, work.manifest, self.options, writer, lock, self.processes, self.parts)
        scheduler = Scheduler(launcher, self.pool, observer, self.beside)

        def take(work: Work) -> None:
            launcher.manifest, scheduler.turn = work.manifest, work.turn
            for state in work.kept:
                scheduler.learn(state.trial.config.id, state.result)
            for result in work.alike:
                scheduler.learn(work.manifest.configs[0].id, result)
            scheduler.submit(work.all_jobs)

        def take_more() -> None:
            while further := more():
                take(further)

        take(work)
        observer.began(folder.path, scheduler.describe_place())
        with signals_deferred(lambda: scheduler.stop("the run was interrupted")):
            try:
                scheduler.run(take_more)
                outcome = Outcome(scheduler.stopped, scheduler.fatal)
                if not work.manifest.task.is_isolated_call:  # a call raises, and only its script can resume it
                    outcome.tell_of_a_stop(observer, folder)
                return outcome
            finally:
                observer.finished(waited=True)


def clear_the_way(folder: RunFolder, jobs: Iterable[Job]) -> None:
    """Ends what is left of the jobs' earlier attempts. The caller holds the run's lock, so those have no parent."""
    earlier = [folder.trial(job.trial.id).attempt(job.attempt - 1) for job in jobs if job.attempt > 1]
    if not earlier:
        return
    end_survivors([attempt.log for attempt in earlier], ATTEMPT_VARIABLE)
    for attempt in earlier:
        if is_held(attempt.log):  # by a process of another host or user
            spec = attempt.spec_if_sound()
            raise FolderError(
                f"A process of the killed attempt {attempt.path} still runs on {spec.host if spec else 'some host'}, "
                f"and cannot be ended from here ({socket.gethostname()}). Resume there, or end it first."
            )
