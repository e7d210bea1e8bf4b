"""Keeps `n_jobs` slots busy across arrays.

SLURM throttles each array by itself, so a later one is submitted to wait for all before it. That holds the limit with
nobody watching. Its tasks are let go sooner, one for each free slot: by the call as it submits or waits, and by each
task as it ends. All of them let the oldest tasks go, so they cannot exceed the limit between them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence

from foldrunner.core.store.records import PREPARE
from foldrunner.errors import SlurmError
from foldrunner.slurm import programs
from foldrunner.slurm.tasks import Task


class Throttle:
    def __init__(self, n_jobs: int) -> None:
        self._n_jobs = n_jobs
        self._released: set[str] = set()

    def fill_free_slots(self, tasks: Sequence[Task], withdrawn: Collection[str] = ()) -> None:
        """`tasks` are all of the run, oldest first."""
        live = [task for task in tasks if task.ending is None and task.id not in withdrawn]
        if any(PREPARE.id in task.trials for task in live):
            return
        own_jobs = {task.job for task in tasks if task.job}
        free = self._n_jobs
        for task in live:
            free -= task.submission.record.trials_at_once
            if free < 0:
                return
            if task.queued and task.id not in self._released and task.queued.waits_for_any(own_jobs):
                self._released.add(task.id)
                with contextlib.suppress(SlurmError):  # it then starts in its turn
                    programs.stop_waiting_for(own_jobs, task.queued, task.submission.record.cluster)
