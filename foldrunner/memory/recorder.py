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
from collections.abc import Mapping, Sequence
from dataclasses import replace

from foldrunner.core.scheduler.parts import MemoryLimits
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.events import Account, lowest_cap, on_card
from foldrunner.core.store.records import OUT_OF_MEMORY, Status, figure_name
from foldrunner.core.system.host import available_bytes
from foldrunner.memory.diagnosis.verdict import Diagnosis, diagnose
from foldrunner.memory.readings import ProcessFiles, Reading, watched_pids
from foldrunner.memory.timeline import Timeline, write_timeline

_MOST_TELLING_FIRST = ("leak", "cache", "spike", "too_big", "neighbour", "unknown", "steady")
_RECENT_READINGS = 600  # about a minute's, from which each step takes the last one before it
_SAVE_SECONDS = 30.0
_MOST_REPEATS = 200
_MOST_PROCESSES = 64  # a shell script may start thousands, one after another

_Recent = Mapping[str, list[tuple[float, int]]]


class _Process:
    """Collects what one process has read of itself."""

    def __init__(self, files: ProcessFiles) -> None:
        self.files = files
        self.timeline = Timeline()
        self.steps = 0
        self.last_read = 0.0
        self._last_step_time: float | None = None
        self.peaks: dict[str, int] = {}

    def take(self, reading: Reading, recent: _Recent, seconds: float) -> None:
        timeline = self.timeline
        self.last_read = seconds
        for name, size in reading.figures.items():
            self.peaks[name] = max(size, self.peaks.get(name, 0))
        if reading.clock == "start-up":  # it only says that the growth seen from outside is that of imports
            return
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
        step_seconds = (reading.time - since) / max(reading.steps - self.steps, 1)
        for step in range(max(self.steps, reading.steps - _MOST_REPEATS) + 1, reading.steps + 1):
            moment = reading.time if step == reading.steps else since + (step - self.steps) * step_seconds
            timeline.add_own_step(step, {**reading.figures, **_latest_before(moment, recent)})
        self.steps, self._last_step_time = reading.steps, reading.time


class Recorder:
    """Records one attempt. Watch threads call `add` and `note_others`; the scheduler's loop calls the rest."""

    def __init__(self, folder: AttemptFolder, limits: MemoryLimits, started: float, *, is_trial: bool = True) -> None:
        self.diagnosis: Diagnosis | None = None
        self._folder = folder
        is_call = (spec := folder.spec_if_sound()) is not None and spec.task.is_isolated_call
        self._timeline = Timeline(**vars(limits), is_of_a_trial=is_trial and not is_call)
        self._started = started
        self._lock = threading.Lock()
        self._recent: dict[str, deque[tuple[float, int]]] = {}  # by the name that a figure has at a step
        self._processes: dict[int, _Process] = {}
        self._reports_read = 0
        self._reporter: int | None = None
        self._last_reported: Mapping[str, int] = {}
        self._next_diagnosis = 1.0
        self._next_save = 5.0

    def add(self, **figures: int) -> None:
        now = time.time()
        with self._lock:
            self._timeline.add_outside(max(0.0, now - self._started), figures)
            for name, size in figures.items():
                if not name.startswith("gpu_others"):
                    at_step = "ram_tree" if name == "ram" else name
                    self._recent.setdefault(at_step, deque(maxlen=_RECENT_READINGS)).append((now, size))

    def note_others(self, held: int) -> None:
        self._timeline.ram_of_others = max(held, self._timeline.ram_of_others or 0)

    def follow(self) -> None:
        """Renews the diagnosis if that is due: often at first, then every few seconds."""
        seconds = time.time() - self._started
        if seconds < self._next_diagnosis:
            return
        self._next_diagnosis = seconds + min(5.0, max(0.5, seconds / 20))
        save = seconds >= self._next_save
        if save:
            self._next_save = seconds + _SAVE_SECONDS
        self._assess("running", save)

    def error_that_ended_it(self) -> Status | None:
        """Returns the kind of error that its Python processes did not catch. A lack of memory in any one wins."""
        errors = [ProcessFiles(self._folder.path, pid).ended_by() for pid in watched_pids(self._folder.path)]
        return max(filter(None, errors), key=lambda status: status in OUT_OF_MEMORY, default=None)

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
        processes = self._present_processes(status)
        whole = _with_own_readings(timeline, self._leader(processes))
        if save and (whole.by_seconds or whole.by_step or whole.by_own_step or whole.since_step):
            with contextlib.suppress(OSError):
                write_timeline(self._folder, whole)
        cards = whole.cards()
        accounts = self._folder.accounts() if cards else []
        cards = sorted({*cards, *(one.card for account in accounts for one in account.cards)})
        if len(cards) <= 1:
            self.diagnosis = diagnose(_of_card(whole, min(cards, default=0), accounts), status)
            return self.diagnosis
        cards.sort(key=lambda card: _pressure(timeline, card, accounts), reverse=True)
        diagnoses = []
        for card in cards[:1] if status == "gpu_oom" else cards:
            process = self._leader(_main_users(processes, card))
            own = _of_card(_with_own_readings(timeline, process), card, accounts)
            if process and process.steps and process is not self._processes.get(self._reporter or 0):
                own = replace(own, by_step={})  # another rank's reports say nothing of this card
            diagnoses.append(diagnose(replace(own, card=card), status))
        self.diagnosis = min(diagnoses, key=lambda one: _MOST_TELLING_FIRST.index(one.verdict))
        return self.diagnosis

    def _present_processes(self, status: Status) -> list[_Process]:
        """Returns all processes, or those that were still there if memory ran out."""
        processes = list(self._processes.values())
        if status not in OUT_OF_MEMORY or not processes:
            return processes
        end = max(process.last_read for process in processes)
        return [one for one in processes if one.last_read > end - 5 or one.files.ended_by() in OUT_OF_MEMORY]

    def _leader(self, processes: Sequence[_Process]) -> _Process | None:
        """Returns the process that trains, and not its launcher."""
        reporter = self._processes.get(self._reporter or 0)
        return max(processes, key=lambda one: (one is reporter, one.steps, one.peaks.get("ram", 0)), default=None)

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
            self._reporter = self._reporter or report.pid
            if report.pid != self._reporter:  # ranks would interleave their figures
                continue
            self._last_reported = report.memory or self._last_reported  # quick steps are not all read
            timeline.add_step(report.step, {**self._last_reported, **_latest_before(report.time, recent)})
            if timeline.first_step_seconds is None:
                timeline.first_step_seconds = round(report.time - self._started, 2)


def _with_own_readings(timeline: Timeline, process: _Process | None) -> Timeline:
    if process is None:
        return timeline
    own = process.timeline
    return replace(
        timeline,
        by_own_step=own.by_own_step,
        own_unit=own.own_unit,
        since_step=own.since_step,
        last_read_inside=process.last_read,
        first_step_seconds=own.first_step_seconds or timeline.first_step_seconds,
        findings=process.files.findings(),
    )


def _of_card(timeline: Timeline, card: int, accounts: Sequence[Account]) -> Timeline:
    """Returns one card's timeline, with the cap that was in force there: a script or a library may have lowered it."""
    return replace(timeline.of_card(card), allocator_cap=lowest_cap(on_card(accounts, card)) or timeline.allocator_cap)


def _main_users(processes: Sequence[_Process], card: int) -> list[_Process]:
    """Returns the processes with the most on a card. Ranks often have a context on rank 0's card too."""
    name = figure_name("peak_allocated", card)
    most = max((process.peaks.get(name, 0) for process in processes), default=0)
    return [process for process in processes if process.peaks.get(name, 0) >= most / 2]


def _pressure(timeline: Timeline, card: int, accounts: Sequence[Account]) -> tuple[bool, int]:
    """Ranks the cards by which one ran out: first one on which torch has refused memory, then the fullest."""
    series, processes = timeline.by_seconds.get(figure_name("gpu", card)), on_card(accounts, card)
    peaks = [bucket.high for bucket in series.buckets] if series else []
    peaks += [one.peak_reserved for one in processes]
    return any(one.refusals for one in processes), max(peaks, default=0)


def _latest_before(moment: float, recent: _Recent) -> dict[str, int]:
    figures = {}
    for name, readings in recent.items():
        count_before = bisect.bisect(readings, (moment,))
        if count_before:
            figures[name] = readings[count_before - 1][1]
    return figures
