"""Runs the scheduler in this process, on this machine."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from foldrunner.executors.base import MoreWork, Outcome, Work
from foldrunner.options.run_options import Options
from foldrunner.scheduler.events import Observer
from foldrunner.scheduler.gpu_pool import GpuPool, open_pool
from foldrunner.scheduler.launch import Launcher
from foldrunner.scheduler.loop import Scheduler, most_at_once
from foldrunner.scheduler.process_pool import ProcessPool
from foldrunner.store.folder import RunFolder
from foldrunner.system.locks import FileLock
from foldrunner.system.signals import signals_deferred


@contextlib.contextmanager
def open_local(options: Options) -> Iterator[LocalRunner]:
    with open_pool(options) as pool, contextlib.closing(ProcessPool(options.start_method)) as processes:
        yield LocalRunner(options, pool, processes)


@dataclass(frozen=True)
class LocalRunner:
    options: Options
    pool: GpuPool | None
    processes: ProcessPool

    @property
    def most_at_once(self) -> int | None:
        return most_at_once(self.options, self.pool)

    def run(self, folder: RunFolder, lock: FileLock, work: Work, more: MoreWork, observer: Observer) -> Outcome:
        launcher = Launcher(folder, work.manifest, self.options, uuid.uuid4().hex, lock, self.processes)
        scheduler = Scheduler(launcher, self.pool, observer)

        def take(work: Work) -> None:
            launcher.manifest, scheduler.turn = work.manifest, work.turn
            for state in work.kept:
                scheduler.learn(state.trial.config.id, state.result)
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
                outcome.tell_of_a_stop(observer, folder)
                return outcome
            finally:
                observer.finished(waited=True)
