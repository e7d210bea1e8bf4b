"""Runs the scheduler in this process, on this machine."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from foldrunner.display.progress import Progress
from foldrunner.executors.base import Order, Outcome
from foldrunner.options import Options
from foldrunner.resume import Work
from foldrunner.scheduler.gpus import GpuPool, open_pool
from foldrunner.scheduler.launch import Launcher
from foldrunner.scheduler.loop import Scheduler
from foldrunner.scheduler.starters import Starters
from foldrunner.system.host import signals_deferred


@contextlib.contextmanager
def open_local(options: Options) -> Iterator[LocalRunner]:
    with open_pool(options) as pool, contextlib.closing(Starters(options.start_method)) as starters:
        yield LocalRunner(options, pool, starters)


@dataclass(frozen=True)
class LocalRunner:
    options: Options
    pool: GpuPool | None
    starters: Starters

    def run(self, order: Order) -> Outcome:
        progress = Progress(shown=order.show_progress)
        launcher = Launcher(
            order.folder, order.work.manifest, self.options, uuid.uuid4().hex, order.lock, self.starters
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
