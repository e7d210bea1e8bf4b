"""Declares what the store needs to know of an executor whose trials go on without the caller.

Such an executor keeps records of its own in the run folder, and may have to ask its queue what became of a task.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import foldrunner
from foldrunner.core.store.records import Status

if TYPE_CHECKING:
    from foldrunner.core.store.folder import RunFolder


class TaskEnding(Protocol):
    """Gives the status and the reason for the trials that a task left unfinished."""

    @property
    def status(self) -> Status: ...

    @property
    def reason(self) -> str: ...


class QueueTask(Protocol):
    """Describes the trials that one scheduler elsewhere is to run. Without an `ending` the task waits or runs."""

    @property
    def ending(self) -> TaskEnding | None: ...

    @property
    def trials(self) -> dict[str, dict[str, Any]]:
        """Maps each trial's id to how it starts in this task, including the number of its first `attempt`."""

    @property
    def writer(self) -> str:
        """Returns the name that the specs of the task's attempts give as their writer."""

    @property
    def is_waiting(self) -> bool: ...

    @property
    def code(self) -> str: ...

    @property
    def payloads(self) -> list[str]: ...

    def diagnoses(self) -> dict[str, str]:
        """Returns the diagnoses of the task's running trials, by id."""

    def log(self) -> Path | None: ...


class Queue(Protocol):
    name: str

    def tasks(self, trials: Collection[str] | None = None) -> Sequence[QueueTask]:
        """Returns the run's tasks, oldest first. With `trials`, only the tasks that were given one of them."""

    def live(self) -> Sequence[QueueTask]: ...

    def wait_for_dying_tasks(self) -> None:
        """Waits for the endings of tasks that count as live only because their last files may be on the way."""

    def had_the_last_call(self) -> bool: ...

    def writer(self) -> dict[str, Any] | None:
        """Merges the tasks' states into the form of one writer's state, with the ids of live jobs as `jobs`."""

    def settings(self) -> dict[str, Any]:
        """Returns the stored settings of the last call that used this queue."""

    def cancel(self, reason: str) -> None: ...


def open_queue(folder: RunFolder) -> Queue:
    """Opens a folder's queue. The class is found by name, since the store may not import an executor."""
    queue: Queue = pkgutil.resolve_name(foldrunner._QUEUE)(folder)
    return queue
