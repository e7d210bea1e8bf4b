"""Enforces budgets from threads of their own, so that a slow disk or terminal cannot delay a stop."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from foldrunner.core.options import MIB
from foldrunner.core.options.units import format_duration, format_size
from foldrunner.core.scheduler.attempt import Usage
from foldrunner.core.scheduler.gpu_pool import CardUse, Notify
from foldrunner.core.scheduler.parts import Recorder
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.records import Status
from foldrunner.core.system import host_memory
from foldrunner.core.system.foreground import ForegroundTree
from foldrunner.core.system.processes import ProcessTable, ProcessTree

_PERIOD_SECONDS = 0.1
_EXIT_PATIENCE_SECONDS = 30.0
_NOTABLE_GROWTH = MIB


class Watched(Protocol):
    """An attempt, or the command of `foldrunner diagnose`."""

    folder: AttemptFolder
    usage: Usage

    @property
    def recorder(self) -> Recorder: ...
    @property
    def name(self) -> str: ...
    @property
    def is_prepare(self) -> bool: ...
    @property
    def tree(self) -> ProcessTree | ForegroundTree: ...
    @property
    def grant(self) -> CardUse | None: ...
    @property
    def seconds(self) -> float: ...
    def stop(self, status: Status, reason: str) -> None: ...


class Watch:
    """Calls `check` with each running attempt's pids, ten times a second."""

    def __init__(self, attempts: Callable[[], Sequence[Watched]], notify: Notify) -> None:
        self.notify = notify
        self.error: BaseException | None = None
        self._attempts = attempts
        self._table = ProcessTable()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="foldrunner-watch", daemon=True)

    def __enter__(self) -> Watch:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._closing.wait(_PERIOD_SECONDS):
                if attempts := [attempt for attempt in self._attempts() if attempt.tree.exit is None]:
                    self._table.refresh()
                    self.check([(attempt, self._table.descendants(attempt.tree.root)) for attempt in attempts])
        except BaseException as error:  # the loop raises it: a run must not go on unwatched
            self.error = error

    def check(self, trees: Sequence[tuple[Watched, set[int]]]) -> None:
        raise NotImplementedError


@dataclass
class _Schedule:
    """Says when the costly checks of one attempt are next due."""

    next_exact: float = 0.0
    next_exact_if_growing: float = 0.0
    at_most_then: int = 0
    may_share_memory: bool = False
    next_check_for_result: float = 0.0
    finished_at: float | None = None


class HostWatch(Watch):
    """Measures host memory, and enforces its limit and the timeout."""

    def __init__(
        self, attempts: Callable[[], Sequence[Watched]], notify: Notify, limit: int | None, timeout: float | None
    ) -> None:
        super().__init__(attempts, notify)
        self._limit = limit
        self._timeout = timeout
        self._schedules: dict[int, _Schedule] = {}

    def check(self, trees: Sequence[tuple[Watched, set[int]]]) -> None:
        self._schedules = {
            attempt.tree.root: self._schedules.get(attempt.tree.root, _Schedule()) for attempt, _ in trees
        }
        for attempt, pids in trees:
            attempt.tree.remember(pids)
            self._check_time(attempt, self._schedules[attempt.tree.root])
            if pids:
                self._check_memory(attempt, pids, self._schedules[attempt.tree.root])

    def _check_time(self, attempt: Watched, schedule: _Schedule) -> None:
        if self._timeout is not None and not attempt.is_prepare and attempt.seconds > self._timeout:
            attempt.stop("timeout", f"it ran past its timeout of {format_duration(self._timeout)}")
        if schedule.finished_at is None and attempt.seconds >= schedule.next_check_for_result:
            schedule.next_check_for_result = attempt.seconds + 1
            schedule.finished_at = attempt.seconds if attempt.folder.result_file.exists() else None
        if schedule.finished_at is not None and attempt.seconds - schedule.finished_at > _EXIT_PATIENCE_SECONDS:
            self.notify(
                "slow exit",
                f"The process of {attempt.name} was ended {_EXIT_PATIENCE_SECONDS:.0f} s after its task "
                "returned: a thread or child process kept it alive. Its result stands.",
            )
            attempt.tree.stop()

    def _check_memory(self, attempt: Watched, pids: set[int], schedule: _Schedule) -> None:
        limit = None if attempt.is_prepare else self._limit  # prepare holds all the data at once
        usage, quick = attempt.usage, host_memory.quick_reading(pids)
        usage.peak_mapped_files = max(usage.peak_mapped_files, quick.mapped_files)
        attempt.recorder.note_others(quick.of_others)
        held = quick.at_most
        if len(pids) > 1 or schedule.may_share_memory:  # the batches of workers that have ended may still be there
            now = time.monotonic()
            grown = held - schedule.at_most_then
            may_be_over = limit is not None and (usage.ram or 0) + grown > limit
            due = schedule.next_exact_if_growing if grown > 16 * _NOTABLE_GROWTH else schedule.next_exact
            if now < due and not may_be_over:
                return
            began = time.thread_time()  # not the clock: on a busy machine, the readings would all but cease
            schedule.at_most_then, held = held, host_memory.exact_bytes(pids)
            if limit is not None and held > limit:
                # Shares of a page add up to more than one if a process ends between two of the readings.
                held = min(held, host_memory.exact_bytes(pids))
            schedule.may_share_memory = len(pids) > 1 or held > quick.at_most + _NOTABLE_GROWTH
            # Pages that workers copy as they read them show in no quick reading, so growth is followed closely.
            is_growing = held - (usage.ram or 0) > _NOTABLE_GROWTH and held > (usage.peak_ram or 0)
            seconds = time.thread_time() - began
            schedule.next_exact_if_growing = now + max(0.2, 10 * seconds)
            schedule.next_exact = schedule.next_exact_if_growing if is_growing else now + max(0.5, 100 * seconds)
        usage.ram, usage.peak_ram = held, max(held, usage.peak_ram or 0)
        attempt.recorder.add(ram=held)
        if limit is not None and held > limit:
            attempt.stop(
                "ram_oom", f"it used {format_size(held)} of host memory, over its limit of {format_size(limit)}"
            )
