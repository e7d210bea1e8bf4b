"""Decides when memory has grown enough for an inspection, and starts it.

An inspection walks the task's objects and holds up its training, so inspections are few, and wait for a baseline that
keeps rising. Most trials never need one, so `foldrunner.memory.inspection` is imported only for the first.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import itertools
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import TYPE_CHECKING

from foldrunner.core.options import MIB
from foldrunner.core.system.host_memory import count_children
from foldrunner.core.trial.variables import is_users, outermost_first, short_path
from foldrunner.memory.readings import Finding, MemoryKind

if TYPE_CHECKING:
    from foldrunner.memory.inspection.inspector import Inspector

FIGURES: dict[MemoryKind, str] = {"GPU": "allocated", "host": "ram"}
FIRST_RISE = 32 * MIB
INSPECTIONS_BEFORE_BACKOFF = 10  # after these, each further one waits until there have been half as many readings again
_RISES_BEFORE_THE_FIRST_INSPECTION = 3
_RISES_BETWEEN_INSPECTIONS = 2
_READINGS_OF_A_WARM_UP = 16
_RISES_OF_A_PILE = 4  # of a count; fewer may be a few pools that stay
_STARTERS = {  # by module, class and method
    "threads": [("threading", "Thread", "start")],
    "child processes": [("multiprocessing.process", "BaseProcess", "start"), ("subprocess", "Popen", "__init__")],
}
_LONGEST_HOLD_SECONDS = 10.0  # in case the inspection needs a lock that the main thread holds


class Baseline:
    """Tracks the memory that stays in use between peaks, as the minimum of each window of readings.

    Windows grow over time, so that a regular peak, such as validation, fits inside one and is not taken for growth.
    """

    def __init__(self, notch: int = MIB) -> None:
        self.start: int | None = None
        self._notch = notch
        self.level = 0
        self.rises = 0  # from `start` to `level`
        self._readings = 0
        self._window_ends = 2  # the first step comes before the optimizer's state and the like exist
        self._low = sys.maxsize

    def add(self, value: int) -> bool:
        """Takes a reading, and returns whether the baseline has just risen."""
        self._readings += 1
        if self._readings > 1 and value < self._low:
            self._low = value
        if self._readings < self._window_ends:
            return False
        low, self._low = self._low, sys.maxsize
        self._window_ends += 1 + self._readings // 16
        if self.start is None or low < self.start + (self.level - self.start) // 4:
            self.begin_at(low)
        elif low >= self.level + self._notch:
            # What grows once a fold rises only a few times in all, so a late jump is worth an inspection by itself.
            is_jump = low - self.level >= FIRST_RISE and self._readings > _READINGS_OF_A_WARM_UP
            self.rises += _RISES_BEFORE_THE_FIRST_INSPECTION if is_jump else 1
            self.level = low
            return True
        return False

    def begin_at(self, value: int) -> None:
        self.start, self.level, self.rises = value, value, 0


class Headcount:
    """Counts the process's threads and children. Once either piles up, it notes the line that starts the next."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._baselines = {kind: Baseline(notch=1) for kind in _STARTERS}
        self._readings = 0
        self._last_rises: dict[str, int] = {}  # by reading
        self._lines: dict[str, str] = {}

    def has_news(self) -> bool:
        """Counts, and returns whether `findings` has changed."""
        self._readings += 1
        earlier, self.findings = self.findings, []
        for kind, count in (("threads", threading.active_count()), ("child processes", count_children())):
            baseline = self._baselines[kind]
            if baseline.add(count) and baseline.rises >= _RISES_OF_A_PILE - 1:
                for module, name, method in _STARTERS[kind]:
                    if kind not in self._last_rises and module in sys.modules:
                        self._note_starts(kind, getattr(sys.modules[module], name), method)
                self._last_rises[kind] = self._readings
            if baseline.rises >= _RISES_OF_A_PILE and self._readings < 1.5 * self._last_rises[kind]:
                line = f", started at {self._lines[kind]}" if kind in self._lines else ""
                text = f"Its {kind} pile up: {baseline.level} were alive by then{line}."
                self.findings += [Finding(kind, text, 0, memory) for memory in FIGURES]
        return self.findings != earlier

    def _note_starts(self, kind: str, owner: type, method: str) -> None:
        plain_start = getattr(owner, method)

        @functools.wraps(plain_start)
        def start(*arguments: object, **keywords: object) -> object:
            for frame in outermost_first(sys._getframe()):
                if is_users(frame.f_code.co_filename):
                    self._lines[kind] = f"{short_path(frame.f_code.co_filename)}:{frame.f_lineno}"
            return plain_start(*arguments, **keywords)

        setattr(owner, method, start)


class Trigger:
    """Follows one series of readings, and says which kind of memory has grown enough to be inspected.

    The `Inspector` sets the public attributes of `start_over` from what it finds, and so makes inspections rarer.
    """

    def __init__(self) -> None:
        self._step = 0.0
        self.figures: Mapping[str, int] = {}
        self.growing: MemoryKind | None = None
        self.inspections = 0
        self.figures_at_last_inspection: Mapping[str, int] = {}
        self.highest_inspected = dict.fromkeys(FIGURES, 0)
        self._readings = self._readings_at_last_inspection = 0
        self._step_of_last_comparison = 0.0
        self.start_over()

    def start_over(self) -> None:
        """Begins another series of readings. It is inspected only above the levels that have been inspected."""
        self.baselines = {kind: Baseline() for kind in FIGURES}
        self.rise_needed = dict.fromkeys(FIGURES, FIRST_RISE)
        self.can_compare = False  # with an earlier inspection of this series
        self.suspect: MemoryKind | None = None  # the kind that a known holder fills
        self._least = {kind: level and level + FIRST_RISE for kind, level in self.highest_inspected.items()}

    def add(self, step: float, figures: Mapping[str, int]) -> None:
        self._step, self.figures, self.growing = step, figures, None
        self._readings += 1
        for kind, name in FIGURES.items():
            has_risen = name in figures and self.baselines[kind].add(figures[name])
            if has_risen and self.growing is None and self._is_worth_inspecting(kind):
                self.growing = kind
        # A holder stays named only while it goes on growing, so it is weighed again after half as many steps again.
        if self.suspect and self.growing is None and step > 1.5 * self._step_of_last_comparison:
            self.growing = self.suspect

    def _is_worth_inspecting(self, kind: MemoryKind) -> bool:
        baseline = self.baselines[kind]
        rises_needed = _RISES_BETWEEN_INSPECTIONS if self.can_compare else _RISES_BEFORE_THE_FIRST_INSPECTION
        if baseline.rises < rises_needed:
            return False
        if self.inspections >= INSPECTIONS_BEFORE_BACKOFF and self._readings < 1.5 * self._readings_at_last_inspection:
            return False
        start = baseline.start or 0
        rise_needed = max(self.rise_needed[kind], start // 50)
        return baseline.level >= self._least[kind] and baseline.level - start >= rise_needed

    @property
    def readings_since_inspection(self) -> int:
        return self._readings - self._readings_at_last_inspection

    def note_inspection(self) -> None:
        if self.growing:
            self.inspections += 1
            self._step_of_last_comparison = self._step
        self._readings_at_last_inspection, self.figures_at_last_inspection = self._readings, self.figures
        for kind, name in FIGURES.items():
            if self.growing and name in self.figures:
                self.baselines[kind].begin_at(self.figures[name])
                self.highest_inspected[kind] = max(self.highest_inspected[kind], self.figures[name])


class LazyInspector:
    """Stands in for an `Inspector`, which it imports and makes when the first inspection is due.

    An inspection is never worth the training, so none raises, even if the import fails for lack of memory. The garbage
    collector is paused from before the import: a collection would destroy the evidence of reference cycles.
    """

    def __init__(self, *, is_between_steps: bool = False) -> None:
        self.trigger = Trigger()
        self._is_between_steps = is_between_steps
        self._inspector: Inspector | None = None

    @property
    def findings(self) -> list[Finding]:
        return self._inspector.findings if self._inspector else []

    def start_over(self) -> None:
        self.trigger.start_over()
        if self._inspector:
            self._inspector.start_over()

    def stop_tracing(self, *, only_if_overdue: bool = False) -> None:
        if self._inspector:
            self._inspector.stop_tracing(only_if_overdue=only_if_overdue)

    def is_due(self, step: float, figures: Mapping[str, int]) -> bool:
        """Takes a reading, and returns whether to call `inspect` now."""
        self.trigger.add(step, figures)
        return self.trigger.growing is not None or (self._inspector is not None and self._inspector.has_traced_enough)

    def inspect(self, frames: Sequence[FrameType]) -> None:
        self.trigger.note_inspection()
        with contextlib.suppress(Exception), _collector_paused() as may_collect:
            self._load().inspect(frames, may_collect=may_collect)

    def after_failure(self, frames: Sequence[FrameType], figures: Mapping[str, int]) -> None:
        self.trigger.figures = {**self.trigger.figures, **figures}
        with contextlib.suppress(Exception), _collector_paused() as may_collect:
            self._load().after_failure(frames, may_collect=may_collect)
        self.stop_tracing()

    def find_quick_pile(
        self, frames: Sequence[FrameType], kind: MemoryKind, at_last_step: Mapping[str, int], now: Mapping[str, int]
    ) -> None:
        with contextlib.suppress(Exception), _collector_paused():
            self._load().find_quick_pile(frames, kind, at_last_step, now)

    def _load(self) -> Inspector:
        if self._inspector is None:
            from foldrunner.memory.inspection.inspector import Inspector

            self._inspector = Inspector(self.trigger, is_between_steps=self._is_between_steps)
        return self._inspector


@contextlib.contextmanager
def _collector_paused() -> Iterator[bool]:
    """Yields whether the collector was on. If the task has turned it off, an inspection must not collect either."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield was_on
    finally:
        if was_on:
            gc.enable()


_queued: list[object] = []  # the interpreter's queue holds no reference, and may get to a call much later


@contextlib.contextmanager
def main_thread_paused() -> Iterator[None]:
    """Holds the main thread still between two of its instructions, or as it comes back from native code.

    Left running, it could fill the memory before the inspection is over, and an object that it drops would outlive that
    moment. A signal would interrupt its system calls, so the interpreter's queue of pending calls is used instead.
    """
    gate = threading.Lock()
    with gate:
        # A pending call is a C function of one pointer that returns 0: here, the truth of an object that waits for
        # the gate and is false. It is made of built-ins, as `torch.compile` would take up a frame of Python code.
        waits = filter(callable, itertools.starmap(gate.acquire, [(True, _LONGEST_HOLD_SECONDS)]))
        waiter = type("Waiter", (), {"__bool__": staticmethod(functools.partial(any, waits))})()
        _queued.append(waiter)
        ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(waiter))
        yield
