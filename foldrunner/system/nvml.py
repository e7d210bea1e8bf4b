"""The one gateway to the NVIDIA driver. A figure that the driver withholds is `None`, never zero."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pynvml

from foldrunner.errors import GpuError
from foldrunner.spelling import spell
from foldrunner.system.visibility import Board, Card, hides_all, visible_cards

_WITHHELD = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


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
        self.why_no_cards = "no NVIDIA driver is installed"
        self._handles: dict[str, Any] = {}

    def _discover(self, variable: str | None) -> None:
        self.version = pynvml.nvmlSystemGetDriverVersion()
        boards = [self._board(index) for index in range(pynvml.nvmlDeviceGetCount())]
        self.cards = visible_cards(boards, variable)
        self.why_no_cards = "the driver shows no card that may be used"
        if variable is not None and boards:
            self.why_no_cards = f"CUDA_VISIBLE_DEVICES={variable!r} shows no card that may be used"

    def _board(self, index: int) -> Board:
        handle = _unless_withheld(pynvml.nvmlDeviceGetHandleByIndex, index)
        if handle is None:
            return Board(f"withheld-{index}", [])
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        mode = _unless_withheld(pynvml.nvmlDeviceGetComputeMode, handle)
        if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
            return Board(uuid, [])
        mig = _unless_withheld(pynvml.nvmlDeviceGetMigMode, handle)
        handles = list(_slices(handle)) if mig and mig[0] == pynvml.NVML_DEVICE_MIG_ENABLE else [handle]
        return Board(uuid, [self._card(one, mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS) for one in handles])

    def _card(self, handle: Any, exclusive_process: bool) -> Card:
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        self._handles[uuid] = handle
        memory = _memory(handle)
        capacity = memory.total - getattr(memory, "reserved", 0) if memory else None
        return Card(uuid, _unless_withheld(pynvml.nvmlDeviceGetName, handle) or "GPU", capacity, exclusive_process)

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
        return CardReading(memory.free if memory else None, usage, clients, lists_processes=compute is not None)


@contextlib.contextmanager
def open_driver() -> Iterator[Driver]:
    """A driver without cards if none is installed. One that is installed but broken is an error."""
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
                    raise GpuError(
                        f"An NVIDIA driver is installed but does not work: {error}. "
                        f"Check nvidia-smi, or pass {spell('gpus', 0)} to train on the CPU."
                    ) from None
        yield driver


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


def _memory(handle: Any) -> Any:
    for version in (pynvml.nvmlMemory_v2, None):
        memory = _unless_withheld(pynvml.nvmlDeviceGetMemoryInfo, handle, version)
        if memory is not None and memory.total:
            return memory
    return None


def _processes(handle: Any, kind: str) -> list[Any] | None:
    for version in ("v3", "v2"):  # pynvml does not fall back for an older driver
        function = getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_{version}", None)
        if function and (processes := _unless_withheld(function, handle)) is not None:
            return list(processes)
    return None
