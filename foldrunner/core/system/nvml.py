"""The one gateway to the NVIDIA driver. A figure that the driver withholds is `None`, never zero."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pynvml

from foldrunner.core.options import MIB
from foldrunner.core.options.checks import spell
from foldrunner.core.system.host_memory import spare_bytes, total_bytes
from foldrunner.core.system.visibility import Board, Card, hides_all, visible_boards, visible_cards
from foldrunner.errors import GpuError

_WITHHELD = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_SHARE_OF_HOST = 7 / 8  # that a card with unified memory offers; the rest is for the system and the trials' processes


@dataclass(frozen=True)
class CardReading:
    free: int | None
    usage: dict[int, int | None] = field(default_factory=dict)  # by the pid that the driver knows
    mps_clients: frozenset[int] = frozenset()
    lists_processes: bool = True


class Driver:
    """The cards that this process may use. Creates no CUDA context."""

    def __init__(self) -> None:
        self.version: str | None = None
        self.cards: list[Card] = []
        self.unreadable: list[str] = []  # the visible cards that were skipped, each with its error
        self.why_no_cards = "no NVIDIA driver is installed"
        self._handles: dict[str, Any] = {}

    def _discover(self, variable: str | None) -> None:
        self.version = pynvml.nvmlSystemGetDriverVersion()
        boards = [self._board(index) for index in range(pynvml.nvmlDeviceGetCount())]
        self.cards = visible_cards(boards, variable)
        faults = [board.fault for board in visible_boards(boards, variable) if board.fault]
        self.unreadable = list(dict.fromkeys(faults))
        if self.unreadable and not self.cards:
            raise _broken(f"NVML cannot read {', '.join(self.unreadable)}")
        self.why_no_cards = "the driver shows no card that may be used"
        if variable is not None and boards:
            self.why_no_cards = f"CUDA_VISIBLE_DEVICES={variable!r} shows no card that may be used"

    def _board(self, index: int) -> Board:
        """Describes one card. A card that has fallen off the bus is still counted, but answers with errors."""
        uuid, cards, fault = f"unknown-{index}", [], None
        try:
            handle = _unless_withheld(pynvml.nvmlDeviceGetHandleByIndex, index)
            if handle is None:
                return Board(uuid, [])
            uuid = pynvml.nvmlDeviceGetUUID(handle)
            mode = _unless_withheld(pynvml.nvmlDeviceGetComputeMode, handle)
            if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
                return Board(uuid, [])
            mig = _unless_withheld(pynvml.nvmlDeviceGetMigMode, handle)
            handles = list(_slices(handle)) if mig and mig[0] == pynvml.NVML_DEVICE_MIG_ENABLE else [handle]
        except pynvml.NVMLError as error:
            return Board(uuid, [], f"card {index} of nvidia-smi ({error})")
        for card_handle in handles:
            try:
                cards.append(self._card(card_handle, mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS))
            except pynvml.NVMLError as error:
                what = "card" if card_handle is handle else "a slice of card"
                fault = f"{what} {index} of nvidia-smi ({error})"
        return Board(uuid, cards, fault)

    def _card(self, handle: Any, exclusive_process: bool) -> Card:
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        self._handles[uuid] = handle
        name = _unless_withheld(pynvml.nvmlDeviceGetName, handle) or "GPU"
        if not uuid.startswith("MIG-") and _has_unified_memory(handle):
            return Card(uuid, name, int(total_bytes() * _SHARE_OF_HOST), exclusive_process, unified=True)
        memory = _memory(handle)
        capacity = memory.total - getattr(memory, "reserved", 0) if memory else None
        return Card(uuid, name, capacity, exclusive_process)

    def read(self, card: Card) -> CardReading:
        handle = self._handles[card.uuid]
        try:
            compute, graphics, mps = (_processes(handle, kind) for kind in ("Compute", "Graphics", "MPSCompute"))
            memory = _memory(handle)
        except pynvml.NVMLError as error:
            raise GpuError(f"NVML cannot read {card.uuid}: {error}") from None
        usage: dict[int, int | None] = {}
        for process in (compute or []) + (graphics or []) + (mps or []):
            # A pid can be in several lists for the same memory. A context is never empty, so 0 is withheld.
            usage[process.pid] = max(usage.get(process.pid) or 0, process.usedGpuMemory or 0) or None
        clients = frozenset(process.pid for process in mps or [])
        free = memory.free if memory else None
        if card.unified and card.capacity:
            free = min(card.capacity, spare_bytes())  # not a cgroup's figure: CUDA's memory is not charged to one
        return CardReading(free, usage, clients, lists_processes=compute is not None)


@contextlib.contextmanager
def open_driver() -> Iterator[Driver]:
    """Yields the driver, which has no cards if none is installed. One that is installed but broken is an error."""
    driver = Driver()
    variable = os.environ.get("CUDA_VISIBLE_DEVICES")
    with contextlib.ExitStack() as stack:
        if hides_all(variable):
            driver.why_no_cards = f"CUDA_VISIBLE_DEVICES={variable!r} hides every card"
        else:
            try:
                pynvml.nvmlInit()
                stack.callback(_shut_down)
                driver._discover(variable)
            except pynvml.NVMLError as error:
                if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
                    raise _broken(str(error)) from None
        yield driver


def _broken(cause: str) -> GpuError:
    return GpuError(
        f"An NVIDIA driver is installed but does not work: {cause}. "
        f"Check nvidia-smi, or pass {spell('gpus', 0)} to train on the CPU."
    )


def _shut_down() -> None:
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlShutdown()


def _unless_withheld(function: Any, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _WITHHELD:
            return None
        raise


def _slices(handle: Any) -> Iterator[Any]:
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        try:
            yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
        except pynvml.NVMLError as error:
            if error.value not in (pynvml.NVML_ERROR_NOT_FOUND, *_WITHHELD):
                raise


def _has_unified_memory(handle: Any) -> bool:
    """Tells whether the card's memory is the host's.

    For a card such as GB10 or a Jetson's, drivers deny that it has memory, or give zero or the host's size.
    """
    try:
        total: int = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    except pynvml.NVMLError as error:
        return bool(error.value == pynvml.NVML_ERROR_NOT_SUPPORTED)
    return total == 0 or abs(total - total_bytes()) < MIB


def _memory(handle: Any) -> Any:
    for version in (pynvml.nvmlMemory_v2, None):
        memory = _unless_withheld(pynvml.nvmlDeviceGetMemoryInfo, handle, version)
        if memory is not None and memory.total:
            return memory
    return None


def _processes(handle: Any, kind: str) -> list[Any] | None:
    for version in ("v3", "v2"):  # pynvml does not fall back for an older driver
        function = getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_{version}", None)
        processes = _unless_withheld(function, handle) if function else None
        if processes is not None:
            return list(processes)
    return None
