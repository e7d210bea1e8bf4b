"""Feeds a tracker while a run goes on, from a thread of its own: a slow or broken server must not hold up a trial."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Sequence

from foldrunner.core.options.safe_text import printable
from foldrunner.core.scheduler.events import Observer, Running
from foldrunner.core.scheduler.recovery import Job
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import Manifest, Result, TrialRef
from foldrunner.core.store.states import TrialState
from foldrunner.errors import FoldrunnerWarning, warn
from foldrunner.results.trackers.feed import Feed, Tracker
from foldrunner.results.view import RunView

_UPDATE_SECONDS = 2.0
_PATIENCE_SECONDS = 30.0  # at the end, for a tracker that has stopped taking anything


class LiveTracker(Observer):
    def __init__(self, name: str, open_tracker: Callable[[RunFolder], Tracker], folder: RunFolder) -> None:
        self._name, self._open_tracker, self._folder = name, open_tracker, folder
        self._changed = threading.Condition()
        self._due: dict[str, tuple[TrialRef, AttemptFolder, Result]] = {}  # by trial: only its latest state matters
        self._is_closing = False
        self._feed: Feed | None = None
        self._updates = 0
        self._last_tick = 0.0
        self._failure: str | None = None
        self._has_warned = False
        self._thread = threading.Thread(target=self._work, name=f"foldrunner {name}", daemon=True)

    def planned(self, manifest: Manifest, to_run: Sequence[TrialRef], kept: Sequence[TrialState]) -> None:
        if self._thread.ident is None:  # only now, so that a call which is refused leaves no trace in the tracker
            self._thread.start()
        for state in kept:
            self._note(state.trial, state.latest, state.result)

    def started(self, trial: TrialRef, attempt: AttemptFolder) -> None:
        self._note(trial, attempt, Result("running"))

    def ended(self, trial: TrialRef, attempt: AttemptFolder | None, result: Result, again: Job | None) -> None:
        # One that was dropped between two attempts comes without any.
        attempt = attempt or next(reversed(self._folder.trial(trial.id).attempts()), None)
        self._note(trial, attempt, Result("running") if again else result)

    def tick(self, running: Sequence[Running], queued: int, waiting_for: str | None) -> None:
        if time.monotonic() - self._last_tick < _UPDATE_SECONDS:
            return
        self._last_tick = time.monotonic()
        for one in running:
            self._note(one.trial, one.attempt, Result("running"))
        with contextlib.suppress(FoldrunnerWarning):  # where warnings are errors, this one waits until the end
            self._warn_of_failure()

    def close(self) -> None:
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        while self._thread.is_alive():
            before = self._progress()
            self._thread.join(_PATIENCE_SECONDS)
            if self._thread.is_alive() and self._progress() == before:
                self._failure = f"it has taken nothing for {_PATIENCE_SECONDS:.0f} s"
                break
        self._warn_of_failure()

    def _progress(self) -> int:
        return self._updates + (self._feed.batches_sent if self._feed else 0)

    def _note(self, trial: TrialRef, attempt: AttemptFolder | None, result: Result) -> None:
        if attempt and not trial.is_prepare and not self._failure:
            with self._changed:
                self._due[trial.id] = trial, attempt, result
                self._changed.notify()

    def _next_due(self) -> tuple[TrialRef, AttemptFolder, Result] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._due or self._is_closing)
            return self._due.pop(next(iter(self._due))) if self._due else None

    def _work(self) -> None:
        try:
            with contextlib.closing(Feed(self._open_tracker(self._folder))) as self._feed:
                while (due := self._next_due()) and not self._failure:
                    self._feed.update(*due)
                    self._updates += 1
                if not self._failure:
                    self._feed.tracker.summarize(RunView(self._folder, as_writer=True))
        except Exception as error:
            self._failure = f"{type(error).__name__}: {printable(str(error))[:500].rstrip('.')}"

    def _warn_of_failure(self) -> None:
        if self._failure and not self._has_warned:
            warn(
                f"Tracking with {self._name} has stopped, which does not affect the run: {self._failure}.\n"
                f"To send the rest later: foldrunner report {self._folder.path} --track {self._name}"
            )
            self._has_warned = True
