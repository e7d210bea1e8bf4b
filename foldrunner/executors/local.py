"""Runs the scheduler in this process, on this machine."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from foldrunner.executors.base import Order, Outcome
from foldrunner.observers.terminal.progress import Progress
from foldrunner.options.run_options import Options
from foldrunner.scheduler.gpu_pool import GpuPool, open_pool
from foldrunner.scheduler.launch import Launcher
from foldrunner.scheduler.loop import Scheduler
from foldrunner.scheduler.process_pool import ProcessPool
from foldrunner.session.resume import Work
from foldrunner.system.host import signals_deferred


@contextlib.contextmanager
def open_local(options: Options) -> Iterator[LocalRunner]:
    with open_pool(options) as pool, contextlib.closing(ProcessPool(options.start_method)) as processes:
        yield LocalRunner(options, pool, processes)


@dataclass(frozen=True)
class LocalRunner:
    options: Options
    pool: GpuPool | None
    processes: ProcessPool

    def run(self, order: Order) -> Outcome:
        progress = Progress(shown=order.show_progress)
        launcher = Launcher(
            order.folder, order.work.manifest, self.options, uuid.uuid4().hex, order.lock, self.processes
        )
        scheduler = Scheduler(launcher, self.pool, progress, order.on_end)

        def take(work: Work) -> None:
            launcher.manifest = work.manifest
            if work.note and order.show_progress:
                progress.notice(work.note)
            progress.expect(work.manifest, work.jobs, work.kept)
            for state in work.kept:
                scheduler.learn(state.trial.config.id, state.result)
            scheduler.submit(work.jobs)

        def take_more() -> None:
            while work := order.more():
                take(work)

        take(order.work)
        progress.announce(order.folder.path, self.pool)
        with signals_deferred(lambda: scheduler.stop("the run was interrupted")), progress:
            scheduler.run(take_more, prepare=order.work.prepare)
            if scheduler.stopped:
                progress.notice(f"Stopped: {scheduler.stopped}. To go on: foldrunner resume {order.folder.path}")
        return Outcome(scheduler.stopped, scheduler.fatal)
