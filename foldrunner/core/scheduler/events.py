"""The events of a run, the same wherever its trials run. An observer is told of each once, and is never asked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from foldrunner.core.scheduler.recovery import Job
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.records import Manifest, Result, TrialRef
from foldrunner.core.store.states import TrialState


@dataclass(frozen=True)
class Running:
    """An attempt at one moment. Its reports are in `attempt`."""

    trial: TrialRef
    attempt: AttemptFolder
    seconds: float
    is_stopping: bool = False
    gpu: int | None = None
    ram: int | None = None
    gpu_budget: int | None = None
    other_host: str | None = None  # its memory is then unknown


class Observer:
    """Ignores every event, so that a subclass need take only those that it wants.

    Example:
        >>> class Bell(Observer):
        ...     def ended(self, trial, attempt, result, again):
        ...         print("\\a" if result.status == "error" else "", end="")
    """

    def planned(self, manifest: Manifest, to_run: Sequence[TrialRef], kept: Sequence[TrialState]) -> None:
        """Comes first, and again whenever the source adds trials. `kept` are those that need not run."""

    def began(self, folder: Path, place: str | None) -> None:
        """Marks the start of the work.

        `place` says in a sentence what runs the trials here, and is `None` if they go to a queue.
        """

    def remark(self, message: str) -> None:
        """Gives a sentence on how the run goes, for someone who follows it."""

    def notice(self, message: str) -> None:
        """Gives a sentence that the user should see in any case."""

    def started(self, trial: TrialRef, attempt: AttemptFolder) -> None:
        """Marks the start of an attempt. On another host, a short attempt can pass without this event."""

    def ended(self, trial: TrialRef, attempt: AttemptFolder | None, result: Result, again: Job | None) -> None:
        """Marks the end of an attempt, which is the trial's last without `again`.

        For a trial on another host, only the last attempt is told of.
        """

    def tick(self, running: Sequence[Running], queued: int, waiting_for: str | None) -> None:
        """Comes a few times a second, or every few seconds while a queue is followed."""

    def finished(self, *, waited: bool) -> None:
        """Comes last. If the call has not `waited`, its trials go on without it."""


class Observers(Observer):
    """Passes each event on, so that whoever tells it need not know who listens."""

    def __init__(self, members: Sequence[Observer]) -> None:
        self._members = members

    def planned(self, manifest: Manifest, to_run: Sequence[TrialRef], kept: Sequence[TrialState]) -> None:
        for member in self._members:
            member.planned(manifest, to_run, kept)

    def began(self, folder: Path, place: str | None) -> None:
        for member in self._members:
            member.began(folder, place)

    def remark(self, message: str) -> None:
        for member in self._members:
            member.remark(message)

    def notice(self, message: str) -> None:
        for member in self._members:
            member.notice(message)

    def started(self, trial: TrialRef, attempt: AttemptFolder) -> None:
        for member in self._members:
            member.started(trial, attempt)

    def ended(self, trial: TrialRef, attempt: AttemptFolder | None, result: Result, again: Job | None) -> None:
        for member in self._members:
            member.ended(trial, attempt, result, again)

    def tick(self, running: Sequence[Running], queued: int, waiting_for: str | None) -> None:
        for member in self._members:
            member.tick(running, queued, waiting_for)

    def finished(self, *, waited: bool) -> None:
        for member in self._members:
            member.finished(waited=waited)
