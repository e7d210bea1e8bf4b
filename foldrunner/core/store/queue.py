"""What the store needs to know of an executor whose trials go on without the caller.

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
    """Holds for the trials that the task left unfinished."""

    @property
    def status(self) -> Status: ...

    @property
    def reason(self) -> str: ...


class QueueTask(Protocol):
    """Some trials that one scheduler elsewhere is to run, at one moment. Without an `ending` it waits or runs."""

    @property
    def ending(self) -> TaskEnding | None: ...

    @property
    def trials(self) -> dict[str, dict[str, Any]]:
        """By id, each with the number of its first `attempt` there."""

    @property
    def writer(self) -> str:
        """As the specs of its attempts name it."""

    @property
    def is_waiting(self) -> bool: ...

    @property
    def code(self) -> str: ...

    @property
    def payloads(self) -> list[str]: ...

    def diagnoses(self) -> dict[str, str]:
        """Of its running trials."""

    def log(self) -> Path | None: ...


class Queue(Protocol):
    name: str

    def look(self, trials: Collection[str] | None = None) -> Sequence[QueueTask]:
        """Oldest first. With `trials`, only the tasks that were given one of them."""

    def live(self) -> Sequence[QueueTask]: ...

    def had_the_last_call(self) -> bool: ...

    def writer(self) -> dict[str, Any] | None:
        """What its tasks say of themselves, in the form of one writer's state, with the ids of live ones as `jobs`."""

    def settings(self) -> dict[str, Any]:
        """Those of the last call that it had, as they were stored."""

    def cancel(self, reason: str) -> None: ...


def open_queue(folder: RunFolder) -> Queue:
    """By name, since executors are a layer above the store."""
    queue: Queue = pkgutil.resolve_name(foldrunner._QUEUE)(folder)
    return queue
