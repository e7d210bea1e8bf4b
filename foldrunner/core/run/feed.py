"""Joins a source to a runner. Every trial reaches the scheduler this way, whichever front end it comes from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic

from foldrunner.core.run.executor import Outcome, Runner, Work
from foldrunner.core.run.source import Request, Source, Trials
from foldrunner.core.scheduler.events import Observer, Observers
from foldrunner.core.scheduler.recovery import Job
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.files import is_disk_full
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import PREPARE, Manifest, Result, TrialRef
from foldrunner.core.store.states import TrialState
from foldrunner.core.system.locks import FileLock
from foldrunner.errors import FolderError


class Feed(Observer, Generic[Trials]):
    """Asks a source for trials on each round of a runner, and tells it as each trial ends.

    Args:
        admit: Compares what the source asks for with the folder, stores it, and returns what is left to run.

    Attributes:
        under_way: The ids of the trials that wait or run.
    """

    def __init__(self, source: Source[Trials], admit: Callable[[Trials], Work], folder: RunFolder) -> None:
        self.under_way: set[str] = set()
        self._source, self._admit, self._folder = source, admit, folder
        self._running: dict[str, AttemptFolder] = {}
        self._request: Request[Trials] | None = None  # until it has been stored

    def run(self, runner: Runner, lock: FileLock, observers: Sequence[Observer], first: Work | None = None) -> Outcome:
        """Runs until the source asks for no more and all trials have ended, or the run is stopped.

        `first` is work that has been admitted already.
        """
        observer = Observers([*observers, self])

        def more() -> Work | None:
            further = self._ask()
            return further and self._announce(further, observer)

        work = self._announce(first, observer) if first else more()
        return runner.run(self._folder, lock, work, more, observer) if work else Outcome()

    def _ask(self) -> Work | None:
        try:
            self._request = request = self._request or self._source.ask(self._running)
            self._folder.drop(self.under_way.intersection(request.stop))
            work = None if request.start is None else self._admit(request.start)
        except (OSError, FolderError) as error:
            cause = error.__context__ if isinstance(error, FolderError) else error
            if self._running and cause and is_disk_full(cause):
                return None  # running trials can still store their results, and the next round tries again
            raise
        self._request = None
        return work

    def _announce(self, work: Work, observer: Observer) -> Work:
        if work.prepare:
            self.under_way.add(PREPARE.id)
        observer.planned(work.manifest, work.to_run, [state for state in work.kept if state.status != "pending"])
        if work.note:
            observer.remark(work.note)
        if work.notice:
            observer.notice(work.notice)
        return work

    def planned(self, manifest: Manifest, to_run: Sequence[TrialRef], kept: Sequence[TrialState]) -> None:
        self.under_way.update(trial.id for trial in to_run)
        for state in kept:
            self.ended(state.trial, state.latest, state.result, None)

    def started(self, trial: TrialRef, attempt: AttemptFolder) -> None:
        if not trial.is_prepare:
            self._running[trial.id] = attempt

    def ended(self, trial: TrialRef, attempt: AttemptFolder | None, result: Result, again: Job | None) -> None:
        if again is None:
            self.under_way.discard(trial.id)
            self._running.pop(trial.id, None)
            if not trial.is_prepare:
                self._source.tell(trial, result)
