"""What a place to run trials has to offer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from foldrunner.core.scheduler.events import Observer
from foldrunner.core.scheduler.loop import Turn
from foldrunner.core.scheduler.recovery import Job
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import Code, Manifest, Result, TrialRef
from foldrunner.core.store.states import TrialState
from foldrunner.core.system import quoted
from foldrunner.core.system.locks import FileLock


@dataclass(frozen=True)
class Work:
    """What is left to do of a plan, once it has been compared with the folder."""

    manifest: Manifest
    code: Code
    prepare_code: Code
    jobs: list[Job]
    kept: list[TrialState]  # asked for, but not to be run; a `pending` one is in a queue, from an earlier call
    prepare: Job | None = None  # to be done before any job
    note: str | None = None  # on what happens to earlier trials unasked
    reread: list[TrialState] = field(default_factory=list)  # with new results, which are yet to be stored
    current_attempts: list[tuple[TrialState, int]] = field(default_factory=list)  # the attempt whose result counts
    notice: str | None = None  # on checkpoints that are set aside
    turn: Turn | None = None  # `jobs` are in this order, which may change while they wait
    alike: list[Result] = field(default_factory=list)  # of other calls, from which the jobs' automatic budgets start

    @property
    def to_run(self) -> list[TrialRef]:
        """Returns the trials that have yet to end, with those that a queue has already."""
        return [job.trial for job in self.jobs] + [state.trial for state in self.kept if state.status == "pending"]

    @property
    def all_jobs(self) -> list[Job]:
        return [self.prepare, *self.jobs] if self.prepare else self.jobs


@dataclass(frozen=True)
class Outcome:
    stopped: str | None = None  # why not every trial ran
    fatal: bool = False  # fail_fast fired, prepare failed, or the objective is missing
    detached: bool = False  # the call did not wait, so that unfinished trials are no failure

    def tell_of_a_stop(self, observer: Observer, folder: RunFolder) -> None:
        if self.fatal:  # the call's error follows, and says what to do
            observer.notice(f"Stopped: {self.stopped}.")
        elif self.stopped:
            observer.notice(f"Stopped: {self.stopped}. To go on: foldrunner resume {quoted(folder.path)}")


MoreWork = Callable[[], Work | None]


class Runner(Protocol):
    @property
    def most_at_once(self) -> int | None:
        """Returns how many trials can run at once, or `None` where the room on the cards or a cluster decides."""

    def run(self, folder: RunFolder, lock: FileLock, work: Work, more: MoreWork, observer: Observer) -> Outcome:
        """Runs work that is stored in `folder`, whose `lock` the caller holds, and polls `more` meanwhile.

        The observer has heard `planned` of each work, and is to be told of all else.
        """
