"""What a place to run trials has to offer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from foldrunner.session.resume import Work
from foldrunner.store.folder import RunFolder
from foldrunner.store.records import Result, TrialRef
from foldrunner.system.locks import FileLock


@dataclass(frozen=True)
class Order:
    """Work that is stored in its folder and ready to run. The caller holds `lock`.

    Attributes:
        work: A trial that it keeps as `pending` is in the hands of a SLURM job from an earlier call.
        more: Polled while the work runs, for further work.
        on_end: Told of each trial whose last attempt has ended.
    """

    folder: RunFolder
    lock: FileLock
    work: Work
    show_progress: bool
    more: Callable[[], Work | None] = lambda: None
    on_end: Callable[[TrialRef, Result], None] = lambda trial, result: None


@dataclass(frozen=True)
class Outcome:
    stopped: str | None = None  # why not every trial ran
    fatal: bool = False  # fail_fast fired, or prepare failed
    detached: bool = False  # the call did not wait, so that unfinished trials are no failure


class Runner(Protocol):
    def run(self, order: Order) -> Outcome: ...
