"""Caps torch's CUDA allocator, and passes its figures to the parent. Acts only once the user's code starts CUDA."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

from foldrunner.store.attempts import AttemptFolder
from foldrunner.store.readings import CAP_VARIABLE, DIAGNOSE_VARIABLE
from foldrunner.store.records import ATTEMPT_VARIABLE, AllocatorReading
from foldrunner.worker.hooks.imports import when_imported
from foldrunner.worker.hooks.oom_errors import on_each_instance

_READING_SECONDS = 0.2


class AllocatorProbe:
    def __init__(self, folder: AttemptFolder) -> None:
        self._folder = folder
        self._cuda: Any = None
        self._cards = 0
        self._errors_raised = 0
        self._pid: int | None = None
        self._last: AllocatorReading | None = None
        self._writing = threading.Lock()

    def attach(self, torch: Any) -> None:
        # Capping starts CUDA, which would break forked workers. This queue runs when torch starts it anyway.
        # The allocator's environment variable is no alternative: an older torch rejects the key.
        self._cuda = torch.cuda
        torch.cuda._lazy_call(self._start)
        on_each_instance(torch.cuda.OutOfMemoryError, self._count_error)

    def _count_error(self) -> None:
        self._errors_raised += 1

    def _start(self) -> None:
        try:
            if self._folder.exists:
                spec = self._folder.spec()
                self._cards = min(len(spec.cards), self._cuda.device_count())
                self._cap(spec.allocator_cap, list(range(self._cards)))
            else:  # under `foldrunner diagnose` all cards are visible, and most of them are not this command's
                self._cards = self._cuda.device_count()
                self._cap(int(os.environ.get(CAP_VARIABLE, 0)), [self._cuda.current_device()])
        except Exception as error:  # NVML still enforces the budget, so let the training go on
            print(f"foldrunner: torch's allocator could not be capped: {error}", file=sys.stderr)
        self._pid = os.getpid()
        threading.Thread(target=self._keep_reading, name="foldrunner-allocator", daemon=True).start()
        atexit.register(self.stop)

    def _cap(self, cap: int | None, cards: list[int]) -> None:
        if not cap:
            return
        rank = os.environ.get("LOCAL_RANK", "")
        if rank.isdigit() and int(rank) < self._cards:
            cards = [int(rank)]  # touching another rank's card can put a context on it
        for card in cards:
            with self._cuda.device(card):
                total = self._cuda.get_device_properties(card).total_memory
                self._cuda.set_per_process_memory_fraction(min(1.0, cap / total), card)

    def _keep_reading(self) -> None:
        while self._pid is not None:
            time.sleep(_READING_SECONDS)
            self.write_reading()

    def write_reading(self) -> None:
        if self._pid != os.getpid():  # CUDA has not started, or this is a forked child
            return
        with self._writing, contextlib.suppress(Exception):
            figures = [self._cuda.memory_stats(card) for card in range(self._cards)]
            reading = AllocatorReading(
                reserved=[card.get("reserved_bytes.all.current", 0) for card in figures],
                peak_reserved=[card.get("reserved_bytes.all.peak", 0) for card in figures],
                ooms=self._errors_raised,
                has_refused=any(card.get("num_ooms") for card in figures),
            )
            if reading != self._last:
                self._folder.write_allocator_reading(reading)
                self._last = reading

    def stop(self) -> None:
        self.write_reading()
        self._pid = None


def allocator_figures() -> dict[str, int]:
    """Of the card on which torch has reserved the most. Empty until the user's code has started CUDA."""
    cuda = getattr(sys.modules.get("torch"), "__dict__", {}).get("cuda")
    if not (cuda and hasattr(cuda, "memory_stats_as_nested_dict") and cuda.is_initialized()):
        return {}
    figures = cuda.memory_stats_as_nested_dict(_fullest_card(cuda, int(time.monotonic())))  # quicker than flattened
    allocated, reserved = figures["allocated_bytes"]["all"], figures["reserved_bytes"]["all"]
    return {"allocated": allocated["current"], "reserved": reserved["current"], "peak_allocated": allocated["peak"]}


@functools.lru_cache(maxsize=1)
def _fullest_card(cuda: Any, second: int) -> int:
    """Chosen anew every second. The current card would not do: each thread has its own."""

    def reserved(card: int) -> int:
        return int(cuda.memory_stats_as_nested_dict(card)["reserved_bytes"]["all"]["current"])

    return max(range(cuda.device_count()), key=reserved, default=0)


@functools.cache
def watched_folder() -> AttemptFolder:
    """That of this process's attempt, or of the `foldrunner diagnose` that it runs under."""
    return AttemptFolder(Path(os.environ.get(ATTEMPT_VARIABLE) or os.environ[DIAGNOSE_VARIABLE]))


@functools.cache
def watch_allocator() -> AllocatorProbe:
    probe = AllocatorProbe(watched_folder())
    when_imported("torch", probe.attach)
    return probe
