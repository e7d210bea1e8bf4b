"""Leases the cards that this run may use.

Free memory alone does not show room: a trial that has just started has not yet taken what it was promised.
"""

from __future__ import annotations

import contextlib
import gc
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from foldrunner.core.options import MIB
from foldrunner.core.options.checks import spell
from foldrunner.core.options.run_options import Options
from foldrunner.core.options.units import format_size, plural
from foldrunner.core.scheduler import placement
from foldrunner.core.scheduler.placement import CardState, Tenant
from foldrunner.core.system import torch_cuda
from foldrunner.core.system.gpu_leases import GpuLeases, HeldLease, Lease
from foldrunner.core.system.host import free_port
from foldrunner.core.system.nvml import CardReading, Driver, open_driver
from foldrunner.core.system.processes import ProcessTable, process_name
from foldrunner.core.system.visibility import Card
from foldrunner.errors import GpuError, warn

RELEASE_PATIENCE_SECONDS = 30.0
_NOTABLE_BYTES = 512 * MIB  # of memory that no lease accounts for; less is not worth a notice or a wait

Notify = Callable[[str, str], None]  # a topic, of which each is told once, and the message


@dataclass
class CardUse:
    """The cards that one process tree may use."""

    cards: list[Card]
    budget: int | None
    before: dict[str, CardReading]
    pids: set[int] = field(default_factory=set)  # that the driver has listed as this tree's


@dataclass(kw_only=True)
class Grant(CardUse):
    """Cards that are leased to one attempt."""

    held: HeldLease
    release_by: float = 0.0


class GpuPool:
    """Grants cards to attempts and takes them back, in step with the other runs on this machine."""

    def __init__(self, driver: Driver, gpu_leases: GpuLeases, options: Options) -> None:
        self.driver = driver
        self.count = options.gpus or 1
        self.fixed_budgets = _fixed_budgets(driver, self.count, options)
        self.waiting_for: str | None = None
        self._gpu_leases = gpu_leases
        self._host_memory = options.memory
        self._table = ProcessTable()
        self._draining: list[Grant] = []
        self._held_by_caller = _held_by_caller(driver)
        self._refuse_if_the_caller_is_in_the_way()

    def _refuse_if_the_caller_is_in_the_way(self) -> None:
        """Refuses a run for which the caller leaves no room: it waits for the run, so it would never free any."""
        blocked = []
        for card in self.driver.cards:
            held, budget = self._held_by_caller.get(card.uuid, 0), self.fixed_budgets[card.uuid]
            lacks_room = budget and card.capacity and budget > card.capacity - held
            is_exclusive = (
                card.exclusive_process and held and not any(map(_is_mps_server, self.driver.read(card).usage))
            )
            if lacks_room or is_exclusive:
                blocked.append(card)
        if len(self.driver.cards) - len(blocked) >= self.count:
            return
        holdings = []
        for card in blocked:
            if held := self._held_by_caller.get(card.uuid, 0):
                size = "in exclusive-process mode" if card.exclusive_process else f"of {format_size(card.capacity)}"
                holdings.append(f"{format_size(held)} on {self.label(card)}, a card {size}")
        raise GpuError(
            f"No trial could ever start, as the calling process itself holds {'; '.join(holdings)}. Delete its CUDA "
            f"tensors and models, make the call from a fresh process, or lower {spell('gpu_memory')}."
        )

    def note_usage(self, grant: Grant, used: dict[str, int]) -> None:
        """Tells every run on this machine what a trial holds by its own account, for where NVML cannot tell."""
        if used != grant.held.lease.used:
            with contextlib.suppress(OSError), self._gpu_leases.turn():
                grant.held.write(replace(grant.held.lease, used=used))

    def same_budget(self, budget: int | None) -> dict[str, int | None]:
        return {card.uuid: budget for card in self.driver.cards}

    def lease(self, budgets: Mapping[str, int | None], notify: Notify, need: int | None = None) -> Grant | None:
        """Reserves room for one trial, if there is any now.

        `need` is given where the budgets are guesses. If their margin does not fit beside other programs, the trial
        gets whole cards that have room for its need.
        """
        self.release_drained(notify)
        with self._gpu_leases.turn():
            leases = self._gpu_leases.leases()
            self._table.refresh()
            readings, states, unreadable = {}, [], []
            for card in self.driver.cards:
                try:
                    first, readings[card.uuid] = self.driver.read(card), self.driver.read(card)
                    states.append(self._state(card, first, readings[card.uuid], leases))
                except GpuError as error:
                    unreadable.append(str(error))
                    notify("nvml error", f"{error}. No trial starts there until it answers again.")
            chosen = placement.place(states, self.count, budgets)
            if chosen is None and need:
                whole = self.same_budget(None)
                chosen = placement.place([state for state in states if state.room >= need], self.count, whole)
                budgets = whole if chosen else budgets
            if chosen is None:
                self.waiting_for = self._describe_wait(states, budgets, unreadable)
                return None
            cards = [state.card for state in chosen]
            budget = min(filter(None, (budgets[card.uuid] for card in cards)), default=None)
            port = free_port({lease.port for lease in leases})
            held = self._gpu_leases.add(
                Lease([card.uuid for card in cards], budget, port, host_memory=self._host_memory)
            )
        for state in chosen:
            if budget is None and not state.card.unified and state.foreign > _NOTABLE_BYTES:
                holders = f"{placement.holders_text(state)} of {self.label(state.card)}"
                advice = "" if state.of_caller else f"; set {spell('gpu_memory')} to wait for room instead"
                notify(
                    f"foreign {state.card.uuid}",
                    f"{holders[0].upper()}{holders[1:]}. Trials start there anyway{advice}.",
                )
        return Grant(cards, budget, readings, held=held)

    def _state(self, card: Card, first: CardReading, second: CardReading, leases: list[Lease]) -> CardState:
        # Free memory was read between two process lists. Taking the smaller usage errs towards less room.
        tenants, set_aside = [], 0
        on_card = [lease for lease in leases if card.uuid in lease.cards]
        if card.unified and on_card:
            set_aside = (self._host_memory or 0) + sum(lease.host_memory or 0 for lease in on_card)
        for lease in on_card:
            pids = self._table.descendants(lease.root) if lease.root else set()
            used = min(sum(reading.usage.get(pid) or 0 for pid in pids) for reading in (first, second))
            tenants.append(Tenant(lease.budget, used or lease.used.get(card.uuid, 0)))
        if card.exclusive_process and any(map(_is_mps_server, second.usage)):
            card = replace(card, exclusive_process=False)  # the MPS server holds the one context for all
        of_caller = self._held_by_caller.get(card.uuid, 0)
        return CardState(card, first.free, tenants, bool(second.usage), of_caller, set_aside)

    def label(self, card: Card) -> str:
        uuids = [visible.uuid for visible in self.driver.cards]
        return f"GPU {uuids.index(card.uuid)}"

    def _describe_wait(self, states: list[CardState], budgets: Mapping[str, int | None], unreadable: list[str]) -> str:
        budget = min(filter(None, budgets.values()), default=None)
        need = f"{format_size(budget)} on {plural(self.count, 'GPU')}" if budget else plural(self.count, "free GPU")
        reasons = []
        for state in states:
            if reason := placement.obstacle(state, budgets[state.card.uuid]):
                reasons.append(f"{self.label(state.card)} {reason}")
        return f"{need}: {'; '.join(reasons + unreadable)}"

    def started(self, grant: Grant, root: int) -> None:
        with self._gpu_leases.turn():
            grant.held.write(replace(grant.held.lease, root=root))

    def give_back(self, grant: Grant, notify: Notify) -> None:
        """Starts to end a lease.

        The driver can go on charging a dead process for some seconds, so the lease lasts until it stops.
        """
        grant.release_by = time.monotonic() + RELEASE_PATIENCE_SECONDS
        self._draining.append(grant)
        self.release_drained(notify)

    def release_drained(self, notify: Notify) -> None:
        for grant in list(self._draining):
            if self._still_charged(grant):
                if time.monotonic() < grant.release_by:
                    continue
                notify(
                    "slow release",
                    f"A trial's GPU memory was not free {RELEASE_PATIENCE_SECONDS:.0f} s after it ended. "
                    "It counts as another program's from now on.",
                )
            self._draining.remove(grant)
            grant.held.release()

    def _still_charged(self, grant: Grant) -> bool:
        with contextlib.suppress(GpuError):
            for card in grant.cards:
                now, before = self.driver.read(card), grant.before[card.uuid]
                if grant.pids & now.usage.keys():
                    return True
                if card.unified:  # what is free there moves with all that the host does
                    continue
                # It had the card whole and the driver never listed it, so only free memory can tell.
                unattributed = grant.budget is None and not grant.pids
                if unattributed and before.free and now.free and before.free - now.free > _NOTABLE_BYTES:
                    return True
        return False

    def close(self) -> None:
        for grant in self._draining:
            grant.held.release()


def _held_by_caller(driver: Driver) -> dict[str, int]:
    """Returns what this process holds on each card once torch has given its idle cache back, as after `debug=True`."""
    held, uuids = {}, [card.uuid for card in driver.cards]
    if torch_cuda.started_cuda():
        gc.collect()
        torch_cuda.release_cache()
        for device in torch_cuda.devices_in_use():  # for where NVML cannot tell
            number = torch_cuda.card_number(device, uuids, os.environ.get("CUDA_VISIBLE_DEVICES", ""))
            statistics = torch_cuda.allocator_statistics(device)
            if number is not None and statistics:
                held[uuids[number]] = statistics["reserved_bytes"]["all"]["current"] + placement.CONTEXT_ALLOWANCE
    for card in driver.cards:
        with contextlib.suppress(GpuError):
            reading = driver.read(card)
            if listed := reading.usage.get(os.getpid()):
                held[card.uuid] = listed
            elif card.uuid in held and card.capacity and reading.free is not None:
                held[card.uuid] = min(held[card.uuid], card.capacity - reading.free)
    return held


def _is_mps_server(pid: int) -> bool:
    return (process_name(pid) or "").startswith("nvidia-cuda-mps")


def _fixed_budgets(driver: Driver, count: int, options: Options) -> dict[str, int | None]:
    """Returns the budget on each card, by UUID. Refuses options under which no trial could ever start."""
    cards = driver.cards
    if len(cards) < count:
        raise GpuError(f"{spell('gpus', count)}, but only {plural(len(cards), 'card')} can be used here.")
    if count > 1 and any(card.uuid.startswith("MIG-") for card in cards):
        raise GpuError(
            f"{spell('gpus', count)}, but a process can use only one MIG slice. "
            f"Hide the slices, or pass {spell('gpus', 1)}."
        )
    if str(options.gpu_memory).endswith("%") and any(card.capacity is None for card in cards):
        raise GpuError(
            f"{spell('gpu_memory', options.gpu_memory)} needs the card's size, which the driver withholds. Give a size."
        )
    budgets = {card.uuid: options.gpu_budget(card.capacity or 0) for card in cards}
    if placement.slots(cards, count, budgets) == 0:
        sizes = ", ".join(f"{format_size(card.capacity)} ({card.name})" for card in cards)
        too_few = "no card" if count == 1 else f"fewer than {count} cards"
        raise GpuError(
            f"{spell('gpu_memory')} is {format_size(options.gpu_budget(0))}, which {too_few} here can hold: {sizes}."
        )
    return budgets


@contextlib.contextmanager
def open_pool(options: Options) -> Iterator[GpuPool | None]:
    """Yields the cards that the run may lease, or `None` if there is no NVIDIA card for it."""
    with contextlib.ExitStack() as stack:
        driver = None if options.gpus == 0 else stack.enter_context(open_driver())
        if driver and driver.cards:
            for card in driver.unreadable:
                warn(f"NVML cannot read {card}, so it is skipped. Trials run on the other cards.")
            gpu_leases = stack.enter_context(contextlib.closing(GpuLeases()))
            if not gpu_leases.shared:
                warn("The machine's folder of GPU leases is not writable, so other runs cannot see this one's budgets.")
            yield stack.enter_context(contextlib.closing(GpuPool(driver, gpu_leases, options)))
            return
        reason = driver.why_no_cards if driver else spell("gpus", 0)
        if options.gpus:
            raise GpuError(f"{spell('gpus', options.gpus)}, but {reason}. Leave it out to train all the same.")
        if options.gpu_memory is not None:
            warn(f"{spell('gpu_memory')} is not enforced: {reason}.")
        yield None
