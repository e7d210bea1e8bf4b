"""Sees to it that no trial starts in a folder where its earlier attempt still trains."""

from __future__ import annotations

import socket
from collections.abc import Iterable

from foldrunner.core.scheduler.recovery import Job
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import ATTEMPT_VARIABLE
from foldrunner.core.system.locks import is_held
from foldrunner.core.system.survivors import end_survivors
from foldrunner.errors import FolderError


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
