"""Enforces budgets from threads of their own, so that a slow disk or terminal cannot delay a stop."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from foldrunner.errors import GpuError
from foldrunner.options.units import MIB, format_duration, format_size
from foldrunner.scheduler.attempt import Usage
from foldrunner.scheduler.gpu_pool import CardUse, Notify
from foldrunner.scheduler.recorder import Recorder
from foldrunner.store.attempts import AttemptFolder
from foldrunner.store.records import Status
from foldrunner.system import host_memory
from foldrunner.system.foreground_tree import ForegroundTree
from foldrunner.system.nvml import CardReading, Driver
from foldrunner.system.processes import ProcessTable, ProcessTree, process_name
from foldrunner.system.visibility import Card

_PERIOD_SECONDS = 0.1
_EXIT_PATIENCE_SECONDS = 30.0
_UNEXPLAINED = 128 * MIB
_NOTABLE_GROWTH = MIB
_BLIND_AFTER_SECONDS = 1.0  # the driver's lists lag behind a process that starts or ends


class Watched(Protocol):
    """An attempt, or the command of `foldrunner diagnose`."""

    folder: AttemptFolder
    recorder: Recorder
    usage: Usage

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
    """Calls `look` with each running attempt's pids, ten times a second."""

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
                    self.look([(attempt, self._table.descendants(attempt.tree.root)) for attempt in attempts])
        except BaseException as error:  # the loop raises it: a run must not go on unwatched
            self.error = error

    def look(self, trees: Sequence[tuple[Watched, set[int]]]) -> None:
        raise NotImplementedError


@dataclass
class _Pace:
    next_exact: float = 0.0
    next_exact_if_growing: float = 0.0
    at_most_then: int = 0
    has_had_company: bool = False
    next_look_for_result: float = 0.0
    finished_at: float | None = None


class HostWatch(Watch):
    def __init__(
        self, attempts: Callable[[], Sequence[Watched]], notify: Notify, limit: int | None, timeout: float | None
    ) -> None:
        super().__init__(attempts, notify)
        self._limit = limit
        self._timeout = timeout
        self._paces: dict[int, _Pace] = {}

    def look(self, trees: Sequence[tuple[Watched, set[int]]]) -> None:
        self._paces = {attempt.tree.root: self._paces.get(attempt.tree.root, _Pace()) for attempt, _ in trees}
        for attempt, pids in trees:
            attempt.tree.remember(pids)
            self._check_time(attempt, self._paces[attempt.tree.root])
            if pids:
                self._check_memory(attempt, pids, self._paces[attempt.tree.root])

    def _check_time(self, attempt: Watched, pace: _Pace) -> None:
        if self._timeout is not None and not attempt.is_prepare and attempt.seconds > self._timeout:
            attempt.stop("timeout", f"it ran past its timeout of {format_duration(self._timeout)}")
        if pace.finished_at is None and attempt.seconds >= pace.next_look_for_result:
            pace.next_look_for_result = attempt.seconds + 1
            pace.finished_at = attempt.seconds if attempt.folder.task_result_file.exists() else None
        if pace.finished_at is not None and attempt.seconds - pace.finished_at > _EXIT_PATIENCE_SECONDS:
            self.notify(
                "slow exit",
                f"The process of {attempt.name} was ended {_EXIT_PATIENCE_SECONDS:.0f} s after its task "
                "returned: a thread or child process kept it alive. Its result stands.",
            )
            attempt.tree.stop()

    def _check_memory(self, attempt: Watched, pids: set[int], pace: _Pace) -> None:
        limit = None if attempt.is_prepare else self._limit  # prepare holds all the data at once
        usage, quick = attempt.usage, host_memory.quick_reading(pids)
        usage.peak_mapped_files = max(usage.peak_mapped_files, quick.mapped_files)
        attempt.recorder.note_others(quick.of_others)
        held = quick.at_most
        if len(pids) > 1 or pace.has_had_company:  # the batches of workers that have ended may still be there
            now = time.monotonic()
            grown = held - pace.at_most_then
            may_be_over = limit is not None and (usage.ram or 0) + grown > limit
            due = pace.next_exact_if_growing if grown > 16 * _NOTABLE_GROWTH else pace.next_exact
            if now < due and not may_be_over:
                return
            began = time.thread_time()  # not the clock: on a busy machine, the readings would all but cease
            pace.at_most_then, held = held, host_memory.exact_bytes(pids)
            if limit is not None and held > limit:
                # Shares of a page add up to more than one if a process ends between two of the readings.
                held = min(held, host_memory.exact_bytes(pids))
            pace.has_had_company = len(pids) > 1 or held > quick.at_most + _NOTABLE_GROWTH
            # Pages that workers copy as they read them show in no quick reading, so growth is followed closely.
            is_growing = held - (usage.ram or 0) > _NOTABLE_GROWTH and held > (usage.peak_ram or 0)
            seconds = time.thread_time() - began
            pace.next_exact_if_growing = now + max(0.2, 10 * seconds)
            pace.next_exact = pace.next_exact_if_growing if is_growing else now + max(0.5, 100 * seconds)
        usage.ram, usage.peak_ram = held, max(held, usage.peak_ram or 0)
        attempt.recorder.add(ram=held)
        if limit is not None and held > limit:
            attempt.stop(
                "ram_oom", f"it used {format_size(held)} of host memory, over its limit of {format_size(limit)}"
            )


class GpuWatch(Watch):
    def __init__(self, attempts: Callable[[], Sequence[Watched]], notify: Notify, driver: Driver) -> None:
        super().__init__(attempts, notify)
        self._driver = driver
        self._next_stray_check = 0.0
        self._blind_since: dict[int, float] = {}

    def look(self, trees: Sequence[tuple[Watched, set[int]]]) -> None:
        readings: dict[str, CardReading | None] = {}
        for card in {card for attempt, _ in trees if attempt.grant for card in attempt.grant.cards}:
            try:
                readings[card.uuid] = self._driver.read(card)
            except GpuError as error:
                readings[card.uuid] = None
                self.notify("nvml error", f"{error}. Running trials go on under their allocator cap.")
        for attempt, pids in trees:
            if attempt.grant:
                self._check(attempt, attempt.grant, pids, readings)
        if time.monotonic() >= self._next_stray_check:
            self._next_stray_check = time.monotonic() + 1
            for card in self._driver.cards:
                with contextlib.suppress(GpuError):
                    self._check_strays(trees, card, readings.get(card.uuid) or self._driver.read(card))

    def _check_strays(self, trees: Sequence[tuple[Watched, set[int]]], card: Card, reading: CardReading) -> None:
        """A shell script can choose its own card, out of reach of `pin_cards`."""
        for attempt, pids in trees:
            used = sum(reading.usage[pid] or 0 for pid in pids & reading.usage.keys())
            if used and attempt.grant and card not in attempt.grant.cards:
                advice = "a card that is not leased to it. Remove CUDA_VISIBLE_DEVICES from the command"
                self.notify("stray", f"{attempt.name} uses {advice}.")
                if used > (attempt.grant.budget or used) and not pids & reading.mps_clients:
                    attempt.stop("gpu_oom", f"it holds {format_size(used)}, over its budget, on {advice}")

    def _check(self, attempt: Watched, grant: CardUse, pids: set[int], readings: dict[str, CardReading | None]) -> None:
        mine = {card.uuid: readings[card.uuid] for card in grant.cards}
        listed = {uuid: {pid: one.usage[pid] for pid in pids & one.usage.keys()} for uuid, one in mine.items() if one}
        figures = [figure for usage in listed.values() for figure in usage.values()]
        grant.pids.update(*listed.values())
        usage = attempt.usage
        if figures and None not in figures:
            self._blind_since.pop(attempt.tree.root, None)
            usage.gpu, usage.gpu_by_own_account = (max(sum(filter(None, one.values())) for one in listed.values()), {})
        else:
            own = attempt.folder.allocator_reading(pids)
            usage.gpu_by_own_account = dict(zip(mine, own.reserved, strict=False)) if own else {}
            usage.gpu = max(usage.gpu_by_own_account.values(), default=None)
            self._consider_blindness(attempt, bool(figures or usage.gpu) or _unexplained(grant, mine), mine)
        if usage.gpu is not None:
            usage.peak_gpu = max(usage.gpu, usage.peak_gpu or 0)
        attempt.recorder.add(gpu=usage.gpu, gpu_others=_held_by_others(grant, mine, listed, usage))

        if grant.budget is None or (usage.gpu or 0) <= grant.budget:
            return
        if any(one and pids & one.mps_clients for one in mine.values()):
            self.notify(
                "mps",
                f"{attempt.name} is over its GPU budget, but is not stopped: killing an MPS client can harm "
                "the others. Only torch's allocator cap holds it.",
            )
        else:
            attempt.stop(
                "gpu_oom",
                f"its GPU memory peaked at {format_size(usage.gpu)}, over its budget of {format_size(grant.budget)}",
            )

    def _consider_blindness(self, attempt: Watched, in_use: bool, readings: dict[str, CardReading | None]) -> None:
        if not in_use or None in readings.values():
            self._blind_since.pop(attempt.tree.root, None)
        elif attempt.seconds - self._blind_since.setdefault(attempt.tree.root, attempt.seconds) > _BLIND_AFTER_SECONDS:
            self.notify(
                "blind",
                "NVML cannot tell which process holds GPU memory here. Budgets rest on the cap on torch's allocator, "
                "and figures on each trial's own readings. `foldrunner doctor` says how to get full enforcement.",
            )


def _held_by_others(
    grant: CardUse, readings: dict[str, CardReading | None], listed: dict[str, dict[int, int | None]], usage: Usage
) -> int | None:
    """On the attempt's fullest card, if its own share of that card is known."""
    own = usage.gpu_by_own_account or {uuid: sum(filter(None, one.values())) for uuid, one in listed.items()}
    card = max(grant.cards, key=lambda card: own.get(card.uuid, 0))
    reading = readings[card.uuid]
    if usage.gpu is None or reading is None or reading.free is None or card.capacity is None:
        return None
    if card.unified:  # the attempt's own host memory would pass for another program's
        return None
    return max(0, card.capacity - reading.free - usage.gpu)


def _unexplained(grant: CardUse, readings: dict[str, CardReading | None]) -> bool:
    """Whether memory that belongs to no process of this machine's pid space has grown since the lease began."""

    def nameless(card: Card, reading: CardReading) -> int:
        named = sum(used for pid, used in reading.usage.items() if used and process_name(pid) is not None)
        if card.unified:  # what is free there moves with all that the host does
            return sum(filter(None, reading.usage.values())) - named
        return -(reading.free or 0) - named

    for card in grant.cards:
        now, before = readings[card.uuid], grant.before[card.uuid]
        if now and (not now.lists_processes or nameless(card, now) - nameless(card, before) > _UNEXPLAINED):
            return True
    return False
