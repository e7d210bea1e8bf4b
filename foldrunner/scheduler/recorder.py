"""Builds an attempt's timeline while it runs.

It joins the readings from outside with the task's reports, and diagnoses as it goes, so that a leak is named early.
"""

from __future__ import annotations

import bisect
import contextlib
import threading
import time
from collections import deque
from collections.abc import Mapping

from foldrunner.diagnosis.verdict import Diagnosis, diagnose
from foldrunner.store.attempts import AttemptFolder
from foldrunner.store.records import Status
from foldrunner.store.timeline import Timeline
from foldrunner.system.host_memory import available_bytes

_AS_STEP_SERIES = {"gpu": "gpu", "ram": "ram_tree"}
_RECENT_READINGS = 600  # about a minute's, from which each report takes the last one before it
_SAVE_SECONDS = 30.0


class Recorder:
    """Watch threads call `add`; the loop calls the rest."""

    def __init__(self, folder: AttemptFolder, timeline: Timeline, started: float) -> None:
        self.diagnosis: Diagnosis | None = None
        self._folder = folder
        self._timeline = timeline
        self._started = started
        self._lock = threading.Lock()
        self._recent: dict[str, deque[tuple[float, int]]] = {
            name: deque(maxlen=_RECENT_READINGS) for name in _AS_STEP_SERIES
        }
        self._reports_read = 0
        self._reporter: int | None = None
        self._next_diagnosis = 1.0
        self._next_save = 5.0

    def add(self, **figures: int | None) -> None:
        now = time.time()
        with self._lock:
            self._timeline.add_outside(max(0.0, now - self._started), figures)
            for name, readings in self._recent.items():
                if (value := figures.get(name)) is not None:
                    readings.append((now, value))

    def follow(self) -> None:
        """Diagnoses often at first, then every few seconds."""
        seconds = time.time() - self._started
        if seconds < self._next_diagnosis:
            return
        self._next_diagnosis = seconds + min(5.0, max(0.5, seconds / 20))
        save = seconds >= self._next_save
        if save:
            self._next_save = seconds + _SAVE_SECONDS
        self._assess("running", save)

    def finish(self, status: Status) -> Diagnosis:
        if status == "ram_oom":
            self._timeline.ram_left = available_bytes()
        return self._assess(status, save=True)

    def _assess(self, status: Status, save: bool) -> Diagnosis:
        with self._lock:
            recent = {name: list(readings) for name, readings in self._recent.items()}
        self._read_steps(recent)
        with self._lock:
            timeline = self._timeline.copy()  # so that the watch threads need not wait
        if save:
            with contextlib.suppress(OSError):
                self._folder.write_timeline(timeline)
        self.diagnosis = diagnose(timeline, status)
        return self.diagnosis

    def _read_steps(self, recent: Mapping[str, list[tuple[float, int]]]) -> None:
        timeline = self._timeline
        for report, offset in self._folder.reports_from(self._reports_read):
            self._reports_read = offset
            if not self._reporter:
                self._reporter = report.pid
            if report.pid != self._reporter:  # ranks would interleave their figures
                continue
            figures = dict(report.memory)
            for name, readings in recent.items():
                count_before = bisect.bisect(readings, (report.time,))
                if count_before:
                    _, latest = readings[count_before - 1]
                    figures[_AS_STEP_SERIES[name]] = latest
            timeline.add_step(report.step, figures)
            if timeline.first_step_seconds is None:
                timeline.first_step_seconds = round(report.time - self._started, 2)
        timeline.findings = self._folder.findings()
