"""Runs the scheduler in this process, on this machine."""

from __future__ import annotations

import uuid
from collections.abc import Sequence

from foldrunner.options import Options
from foldrunner.progress import Progress
from foldrunner.scheduler.gpus import GpuPool
from foldrunner.scheduler.launch import Launcher
from foldrunner.scheduler.loop import Scheduler
from foldrunner.scheduler.recovery import Job
from foldrunner.store.folder import RunFolder
from foldrunner.store.records import Manifest
from foldrunner.store.states import TrialState
from foldrunner.system.host import signals_deferred
from foldrunner.system.locks import FileLock


def run_here(
    folder: RunFolder,
    lock: FileLock,
    manifest: Manifest,
    jobs: Sequence[Job],
    kept: Sequence[TrialState],
    options: Options,
    pool: GpuPool | None,
    progress: Progress,
) -> str | None:
    """Gives the reason, if the run stopped before every job had ended."""
    scheduler = Scheduler(Launcher(folder, manifest, options, uuid.uuid4().hex, lock), pool, progress)
    for state in kept:
        scheduler.learn(state.trial.config.id, state.result)
    scheduler.submit(jobs)
    with signals_deferred(lambda: scheduler.stop("the run was interrupted")), progress:
        scheduler.run()
        if scheduler.stopped:
            progress.notice(f"Stopped: {scheduler.stopped}. To go on: foldrunner resume {folder.path}")
    return scheduler.stopped
