"""Reads each attempt's GPU memory through NVML, and holds it to its budget on every card."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from foldrunner.core.options import MIB
from foldrunner.core.options.units import format_budget, format_size
from foldrunner.core.scheduler.gpu_pool import CardUse, Notify
from foldrunner.core.scheduler.placement import CONTEXT_ALLOWANCE
from foldrunner.core.scheduler.watch import Watch, Watched
from foldrunner.core.store.events import Account, lowest_cap, on_card
from foldrunner.core.store.records import figure_name
from foldrunner.core.system.nvml import CardReading, Driver
from foldrunner.core.system.processes import process_name
from foldrunner.core.system.visibility import Card
from foldrunner.errors import GpuError

_UNEXPLAINED = 128 * MIB
_ATTRIBUTION_SECONDS = 1.0  # the driver's lists lag behind a process that starts or ends
_RELEASE_PATIENCE_SECONDS = 5.0  # releasing cache waits for the kernels that are running

_Readings = dict[str, CardReading | None]  # by UUID; `None` for a card that gave an error


@dataclass
class _State:
    """What the watch remembers of one attempt. Times count from the attempt's start."""

    unattributed_since: float | None = None
    over_since: float | None = None
    requests: int = 0  # for torch's cache
    excess: list[int] | None = None  # at the latest request, until every process has carried it out


def cache_explains(excess: Sequence[int], accounts: Sequence[Account]) -> bool:
    """Tells whether idle cache can account for all by which each card was over its budget."""
    return all(size <= sum(one.idle for one in on_card(accounts, card)) for card, size in enumerate(excess))


class GpuWatch(Watch):
    """Measures GPU memory and enforces its budget."""

    def __init__(self, attempts: Callable[[], Sequence[Watched]], notify: Notify, driver: Driver) -> None:
        super().__init__(attempts, notify)
        self._driver = driver
        self._next_unleased_check = 0.0
        self._states: dict[int, _State] = {}

    def check(self, trees: Sequence[tuple[Watched, set[int]]]) -> None:
        self._states = {attempt.tree.root: self._states.get(attempt.tree.root, _State()) for attempt, _ in trees}
        readings: _Readings = {}
        for card in {card for attempt, _ in trees if attempt.grant for card in attempt.grant.cards}:
            try:
                readings[card.uuid] = self._driver.read(card)
            except GpuError as error:
                readings[card.uuid] = None
                self.notify("nvml error", f"{error}. Running trials go on under their allocator cap.")
        for attempt, pids in trees:
            if attempt.grant:
                own = {card.uuid: readings[card.uuid] for card in attempt.grant.cards}
                held = self._measure(attempt, attempt.grant, pids, own)
                if attempt.grant.budget:
                    self._enforce(attempt, attempt.grant.budget, pids, own, held)
        if time.monotonic() >= self._next_unleased_check:
            self._next_unleased_check = time.monotonic() + 1
            for card in self._driver.cards:
                with contextlib.suppress(GpuError):
                    self._check_unleased_use(trees, card, readings.get(card.uuid) or self._driver.read(card))

    def _check_unleased_use(self, trees: Sequence[tuple[Watched, set[int]]], card: Card, reading: CardReading) -> None:
        """Warns of an attempt that uses a card outside its lease, and stops it if it passes its budget there.

        A program that is not Python can choose its own card, out of reach of `pin_cards`.
        """
        for attempt, pids in trees:
            used = sum(reading.usage[pid] or 0 for pid in pids & reading.usage.keys())
            if used and attempt.grant and card not in attempt.grant.cards:
                advice = "a card that is not leased to it. Remove CUDA_VISIBLE_DEVICES from the command"
                self.notify("stray", f"{attempt.name} uses {advice}.")
                if used > (attempt.grant.budget or used) and not pids & reading.mps_clients:
                    attempt.stop("gpu_oom", f"it holds {format_size(used)}, over its budget, on {advice}")

    def _measure(self, attempt: Watched, grant: CardUse, pids: set[int], readings: _Readings) -> dict[int, int]:
        """Records and returns what the attempt holds on each card where that is known, by the card's number."""
        usage, listed = attempt.usage, {}
        for number, reading in enumerate(readings.values()):
            if reading and (own_pids := pids & reading.usage.keys()):
                grant.pids.update(own_pids)
                listed[number] = [reading.usage[pid] for pid in own_pids]
        if listed and all(None not in figures for figures in listed.values()):
            self._states[attempt.tree.root].unattributed_since = None
            held = with_contexts = {number: sum(filter(None, figures)) for number, figures in listed.items()}
            usage.gpu_by_own_account = {}
        else:
            accounts = attempt.folder.accounts(pids)
            held, with_contexts = {}, {}
            for number in range(len(grant.cards)):
                if processes := on_card(accounts, number):
                    held[number] = sum(one.reserved for one in processes)
                    with_contexts[number] = held[number] + len(processes) * CONTEXT_ALLOWANCE
            usage.gpu_by_own_account = {grant.cards[number].uuid: size for number, size in with_contexts.items()}
            self._warn_if_unattributed(attempt, bool(listed or held) or _unexplained(grant, readings), readings)

        usage.gpu = max(held.values(), default=None)
        figures = {}
        for number, size in held.items():
            card = grant.cards[number]
            usage.peaks_by_card = {**usage.peaks_by_card, number: max(size, usage.peaks_by_card.get(number, 0))}
            figures[figure_name("gpu", number)] = size
            if (others := _held_by_others(card, readings[card.uuid], with_contexts[number])) is not None:
                figures[figure_name("gpu_others", number)] = others
        attempt.recorder.add(**figures)
        return held

    def _enforce(
        self, attempt: Watched, budget: int, pids: set[int], readings: _Readings, held: dict[int, int]
    ) -> None:
        """Asks an attempt that is over its budget for torch's idle cache, and stops it if that is not enough."""
        state = self._states[attempt.tree.root]
        excess = [max(0, held.get(number, 0) - budget) for number in range(len(readings))]
        is_over = any(excess)
        state.over_since = (state.over_since or attempt.seconds) if is_over else None
        if not (is_over or state.excess):
            return
        accounts = attempt.folder.accounts(pids)
        may_free_enough = bool(accounts) and attempt.seconds - (state.over_since or 0) < _RELEASE_PATIENCE_SECONDS
        if state.excess:
            # No new request in this round, whose reading may be from before the answers.
            if all(account.request >= state.requests for account in accounts):
                may_free_enough = may_free_enough and cache_explains(state.excess, accounts)
                state.excess = None
        elif may_free_enough:
            state.requests, state.excess = state.requests + 1, excess
            with contextlib.suppress(OSError):  # then no answer comes
                attempt.folder.update_control(request=state.requests, excess=excess)
        if may_free_enough or not is_over:
            return
        if any(reading and pids & reading.mps_clients for reading in readings.values()):
            self.notify(
                "mps",
                f"{attempt.name} is over its GPU budget, but is not stopped: killing an MPS client can harm "
                "the others. Only torch's allocator cap holds it.",
            )
            return
        cap = lowest_cap(on_card(accounts, excess.index(max(excess))))
        peak = format_size(max(held.values()))
        attempt.stop("gpu_oom", f"its GPU memory peaked at {peak}, over its budget of {format_budget(budget, cap)}")

    def _warn_if_unattributed(self, attempt: Watched, in_use: bool, readings: _Readings) -> None:
        state = self._states[attempt.tree.root]
        if not in_use or None in readings.values():
            state.unattributed_since = None
            return
        state.unattributed_since = state.unattributed_since or attempt.seconds
        if attempt.seconds - state.unattributed_since > _ATTRIBUTION_SECONDS:
            self.notify(
                "blind",
                "NVML cannot tell which process holds GPU memory here. Budgets rest on the cap on torch's allocator, "
                "and figures on each trial's own readings. `foldrunner doctor` says how to get full enforcement.",
            )


def _held_by_others(card: Card, reading: CardReading | None, own: int) -> int | None:
    if reading is None or reading.free is None or card.capacity is None:
        return None
    if card.unified:  # the attempt's own host memory would pass for another program's
        return None
    return max(0, card.capacity - reading.free - own)


def _unexplained(grant: CardUse, readings: _Readings) -> bool:
    """Tells whether memory that belongs to no process of this machine's pid space has grown since the lease began."""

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
