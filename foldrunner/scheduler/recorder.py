"""Builds an attempt's timeline while it runs.

It joins the readings from outside with those that its processes take of themselves, and diagnoses as it goes, so that
a leak is named early.
"""

from __future__ import annotations

import bisect
import contextlib
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import replace

from foldrunner.diagnosis.verdict import Diagnosis, diagnose
from foldrunner.store.attempts import AttemptFolder
from foldrunner.store.readings import LONGEST_PAUSE, ProcessFiles, Reading, watched_pids
from foldrunner.store.records import OUT_OF_MEMORY, Status
from foldrunner.store.timeline import Timeline
from foldrunner.system.host_memory import available_bytes

_AS_STEP_SERIES = {"gpu": "gpu", "ram": "ram_tree"}
_RECENT_READINGS = 600  # about a minute's, from which each step takes the last one before it
_SAVE_SECONDS = 30.0
_MOST_REPEATS = 200
_MOST_PROCESSES = 64  # a shell script may start thousands, one after another

_Recent = Mapping[str, list[tuple[float, int]]]


class _Process:
    """What one process has read of itself."""

    def __init__(self, files: ProcessFiles) -> None:
        self.files = files
        self.timeline = Timeline()
        self.steps = 0
        self.last_read = 0.0
        self._last_step_time: float | None = None
        self.peak = 0

    def take(self, reading: Reading, recent: _Recent, seconds: float) -> None:
        timeline = self.timeline
        self.last_read, self.peak = seconds, max(self.peak, reading.figures.get("ram", 0))
        if reading.clock == "tick":
            timeline.add_tick(seconds, {**reading.figures, **_latest_before(reading.time, recent)})
            return
        timeline.since_step = {}
        if reading.clock == "report":  # the reports have these figures too, with the task's own step
            return
        if reading.clock != timeline.own_unit:  # a better clock has begun, as an optimizer after batches
            timeline.own_unit, timeline.by_own_step, self.steps = reading.clock, {}, 0
            timeline.first_step_seconds = seconds
        # Quick steps are not all read. A reading stands for those since the last, so that each step weighs the same.
        # The other processes were read meanwhile, and may have grown while this one was calm.
        since = self._last_step_time or reading.time
        step_seconds = min(reading.time - since, LONGEST_PAUSE) / max(reading.steps - self.steps, 1)
        for step in range(max(self.steps, reading.steps - _MOST_REPEATS) + 1, reading.steps + 1):
            moment = reading.time if step == reading.steps else since + (step - self.steps) * step_seconds
            timeline.add_own_step(step, {**reading.figures, **_latest_before(moment, recent)})
        self.steps, self._last_step_time = reading.steps, reading.time


class Recorder:
    """Watch threads call `add` and `note_others`; the loop calls the rest."""

    def __init__(self, folder: AttemptFolder, timeline: Timeline, started: float) -> None:
        self.diagnosis: Diagnosis | None = None
        self._folder = folder
        self._timeline = timeline
        self._started = started
        self._lock = threading.Lock()
        self._recent: dict[str, deque[tuple[float, int]]] = {
            name: deque(maxlen=_RECENT_READINGS) for name in _AS_STEP_SERIES
        }
        self._processes: dict[int, _Process] = {}
        self._reports_read = 0
        self._reporter: int | None = None
        self._last_reported: Mapping[str, int] = {}
        self._next_diagnosis = 1.0
        self._next_save = 5.0

    def add(self, **figures: int | None) -> None:
        now = time.time()
        with self._lock:
            self._timeline.add_outside(max(0.0, now - self._started), figures)
            for name, readings in self._recent.items():
                if (value := figures.get(name)) is not None:
                    readings.append((now, value))

    def note_others(self, held: int) -> None:
        self._timeline.ram_of_others = max(held, self._timeline.ram_of_others or 0)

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

    def error_that_ended_it(self) -> Status | None:
        """The out-of-memory error that one of its Python processes did not catch, if any."""
        for pid in watched_pids(self._folder.path):
            if status := ProcessFiles(self._folder.path, pid).ran_out():
                return status
        return None

    def finish(self, status: Status) -> Diagnosis:
        if status == "ram_oom":
            self._timeline.ram_left = available_bytes()
        diagnosis = self._assess(status, save=True)
        for process in self._processes.values():
            process.files.remove()
        return diagnosis

    def _assess(self, status: Status, save: bool) -> Diagnosis:
        with self._lock:
            recent = {name: list(readings) for name, readings in self._recent.items()}
        self._read_reports(recent)
        self._read_processes(recent)
        with self._lock:
            timeline = self._timeline.copy()  # so that the watch threads need not wait
        if process := self._leading_process(status):
            own = process.timeline
            timeline = replace(
                timeline,
                by_own_step=own.by_own_step,
                own_unit=own.own_unit,
                since_step=own.since_step,
                last_read_inside=process.last_read,
                first_step_seconds=own.first_step_seconds or timeline.first_step_seconds,
                findings=process.files.findings(),
            )
        if save:
            with contextlib.suppress(OSError):
                self._folder.write_timeline(timeline)
        self.diagnosis = diagnose(timeline, status)
        return self.diagnosis

    def _leading_process(self, status: Status) -> _Process | None:
        """The one that trains, and not its launcher. If memory ran out, one that was still there."""
        processes = list(self._processes.values())
        if status in OUT_OF_MEMORY and processes:
            end = max(process.last_read for process in processes)
            processes = [one for one in processes if one.last_read > end - 5 or one.files.ran_out()]
        reporter = self._processes.get(self._reporter or 0)
        return max(processes, key=lambda one: (one is reporter, one.steps, one.peak), default=None)

    def _read_processes(self, recent: _Recent) -> None:
        for pid in watched_pids(self._folder.path):
            if pid not in self._processes:
                self._processes[pid] = _Process(ProcessFiles(self._folder.path, pid))
            process = self._processes[pid]
            for reading in process.files.new_readings():
                process.take(reading, recent, round(reading.time - self._started, 2))
        while len(self._processes) > _MOST_PROCESSES:
            idlest = min(self._processes, key=lambda pid: (self._processes[pid].steps, self._processes[pid].last_read))
            self._processes.pop(idlest).files.remove()

    def _read_reports(self, recent: _Recent) -> None:
        timeline = self._timeline
        for report, offset in self._folder.reports_from(self._reports_read):
            self._reports_read = offset
            if not self._reporter:
                self._reporter = report.pid
            if report.pid != self._reporter:  # ranks would interleave their figures
                continue
            self._last_reported = report.memory or self._last_reported  # quick steps are not all read
            timeline.add_step(report.step, {**self._last_reported, **_latest_before(report.time, recent)})
            if timeline.first_step_seconds is None:
                timeline.first_step_seconds = round(report.time - self._started, 2)


def _latest_before(moment: float, recent: _Recent) -> dict[str, int]:
    figures = {}
    for name, readings in recent.items():
        count_before = bisect.bisect(readings, (moment,))
        if count_before:
            figures[_AS_STEP_SERIES[name]] = readings[count_before - 1][1]
    return figures
