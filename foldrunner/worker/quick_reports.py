"""Writes the reports of very quick steps in batches: one by one, they would take several percent of a 5 ms step.

The watcher's thread writes them. A process that is killed loses its last moment's reports. So this is only for the
attempt's own process, whose other ends are known, and only once there are so many that a single one says little.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from foldrunner.store.records import Report
from foldrunner.worker.leaks.watcher import own_watcher

_FIRST_WRITTEN_AT_ONCE = 200
_QUICK_SECONDS = 1.0  # between two reports
_SECONDS_HELD = 0.5
_MOST_HELD = 10_000  # should the watcher's thread not get its turn
_SCALARS = ("float", "int", "float32", "float64", "Tensor")


class QuickReports:
    def __init__(self) -> None:
        self._write: Callable[[Sequence[Report]], None] | None = None
        self._pid = 0  # while it holds reports back
        self._types: dict[str, type] = {}  # of the metrics that have come as plain numbers
        self._held: list[tuple[int, dict[str, float], float, int, dict[str, int]]] = []
        self._written_at_once = 0
        self._last = 0.0
        self._writing = threading.RLock()

    @contextlib.contextmanager
    def written_by(self, write: Callable[[Sequence[Report]], None]) -> Iterator[None]:
        self._write, self._pid = write, os.getpid()
        own_watcher().on_each_tick = self._flush_if_due
        try:
            yield
        finally:
            self.flush()
            self.switch_off()

    def switch_off(self) -> None:
        self._pid = 0

    def take(self, step: Any, values: Mapping[str, Any]) -> bool:
        """Whether it holds this report now. Every line here costs a cold cache, so it calls next to nothing."""
        now, types, pid = time.time(), self._types, self._pid
        is_quick, self._last = now - self._last < _QUICK_SECONDS, now
        if not (is_quick and types and type(step) is int and pid and len(self._held) < _MOST_HELD):
            return False
        numbers = {}
        try:
            for name, value in values.items():
                kind = type(value)
                if types.get(name) is not kind:
                    return False
                numbers[name] = float(value if kind is float or kind is int else value.item())
        except Exception:  # such as a tensor of several numbers
            return False
        self._held.append((step, numbers, now, pid, own_watcher().note_step("report")))
        return True

    def learn(self, values: Mapping[str, Any], numbers: Mapping[str, float]) -> None:
        """From a report that is written at once, after those that were held."""
        self.flush()
        self._written_at_once += 1
        if self._written_at_once >= _FIRST_WRITTEN_AT_ONCE:
            for name, value in values.items():
                if name in numbers and type(value).__name__ in _SCALARS:
                    self._types[name] = type(value)

    def _flush_if_due(self) -> None:
        with self._writing:
            if self._held and time.time() - self._held[0][2] >= _SECONDS_HELD:
                self.flush()

    def flush(self) -> None:
        if not self._pid:
            return
        with self._writing:
            count = len(self._held)
            if count and self._write:
                reports = list(map(Report._make, self._held[:count]))
                del self._held[:count]
                self._write(reports)


quick_reports = QuickReports()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=quick_reports.switch_off)  # a fork has a copy of what its parent holds
