"""The observer that shows a run on stderr: lines, and below them a live table where there is a terminal."""

from __future__ import annotations

import json
import re
import statistics
import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rich.console import RenderableType

from foldrunner.core.options.spelling import spell
from foldrunner.core.options.units import format_budget, format_duration, format_memory, format_metrics, plural
from foldrunner.core.scheduler.events import Observer, Running
from foldrunner.core.scheduler.recovery import Job
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.records import FAILED, Manifest, Result, SplitInfo, TrialRef
from foldrunner.core.store.states import TrialState
from foldrunner.results.labels import Labels
from foldrunner.results.terminal import event_texts, plain, status_text
from foldrunner.results.terminal.narrow_tables import Table
from foldrunner.results.terminal.stream import Stream

_REDRAW_SECONDS = 0.5
_HEARTBEAT_SECONDS = 300.0  # of a log, which has no table
_RECENT = 20
_MOST_REMOTE_ROWS = 20
_STARTUP_WORTH_A_WORD = 3.0  # seconds


class Progress(Observer):
    """With `shown=False`, only failures and notices."""

    def __init__(self, *, shown: bool) -> None:
        self._shown = shown
        self._stream = Stream()
        self._failures = event_texts.Failures(self._stream)
        self._counts: Counter[str] = Counter()
        self._trials: dict[str, TrialRef] = {}
        self._pruned: set[tuple[str, str]] = set()  # the races and configs that have been told of
        self._startup = self._busy = 0.0
        self._seconds: dict[str | None, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT))  # None: any config
        self._drawn = self._heartbeat = time.monotonic()
        self._waits_told: set[str] = set()
        self._is_queued = False  # its trials run on other hosts
        self._may_open_table = shown

    def planned(self, manifest: Manifest, to_run: Sequence[TrialRef], kept: Sequence[TrialState]) -> None:
        self._manifest = manifest
        self._labels = Labels(manifest.configs, manifest.splits)
        for trial in to_run:
            if trial.id in self._trials and (trial.split.race, trial.config.id) in self._pruned:  # it comes back
                self._counts -= Counter(pruned=1)
        self._pruned -= {(trial.split.race, trial.config.id) for trial in to_run}
        self._trials |= {trial.id: trial for trial in (*to_run, *(state.trial for state in kept))}
        for state in kept:
            self._counts[state.status] += 1
            if state.status == "pruned":
                self._pruned.add((state.trial.split.race, state.trial.config.id))
            self._note_duration(state.trial.config.id, state.result)

    def finished(self, *, waited: bool) -> None:
        self._stream.close_table()
        if self._shown and waited:
            self._stream.say(self._tally())
            self._mention_startup()

    def _has_table(self) -> bool:
        """Opens it on first use, so that a call which only submits has none."""
        if self._may_open_table:
            self._may_open_table = False
            self._stream.open_table()
        return self._stream.has_table

    def _mention_startup(self) -> None:
        is_spawn = self._manifest.options["start_method"] == "spawn"
        is_large = self._startup > max(self._busy / 3, _STARTUP_WORTH_A_WORD)
        if is_spawn and is_large and len(self._trials) > 1 and not self._is_queued:
            self._stream.say(
                f"Starting processes took {self._startup / self._busy:.0%} of the trials' time. "
                f"{spell('start_method', 'forkserver', json.dumps)} imports the libraries only once."
            )

    def began(self, folder: Path, place: str | None) -> None:
        self._is_queued = place is None
        if not self._shown:
            return
        self._stream.say(f"{event_texts.grid_text(self._trials.values())} in {folder}", "bold")
        if kept := self._counts.total():
            self._stream.say(f"Resuming: {self._counts['done']:,} done already, {len(self._trials) - kept:,} to run.")
        if earlier := sum(not config.requested for config in self._manifest.configs):
            self._stream.say(f"The tables also keep the results of {plural(earlier, 'config')} from earlier calls.")
        if later := event_texts.later_text(self._manifest):
            self._stream.say(later)
        if place:
            self._stream.say(place)

    def remark(self, message: str) -> None:
        if self._shown:
            self._stream.say(message)

    def notice(self, message: str) -> None:
        self._stream.say(message, "yellow")

    def started(self, trial: TrialRef, attempt: AttemptFolder) -> None:
        self._waits_told.clear()
        if self._shown and not self._has_table():
            again = f", attempt {attempt.number}" if attempt.number > 1 else ""
            self._stream.say(f"started {trial.describe()}{again}")

    def ended(self, trial: TrialRef, attempt: AttemptFolder | None, result: Result, again: Job | None) -> None:
        self._startup += result.startup_seconds or 0
        self._busy += result.seconds or 0
        if not again and not trial.is_prepare:
            self._counts[result.status] += 1
            self._note_duration(trial.config.id, result)
        if attempt and again and result.sequel:
            if self._shown or result.sequel == "on_oom":
                self._stream.say(f"{trial.describe()} {_sequel_text(attempt, result, again)}", "yellow")
        elif result.status in FAILED:
            self._failures.tell(trial, result, attempt)
            if again:
                self._stream.say("  It will be tried again.")
        elif result.status == "done":
            self.remark(event_texts.done_text(trial, result))
        elif result.status == "pruned" and (trial.split.race, trial.config.id) not in self._pruned:
            self._pruned.add((trial.split.race, trial.config.id))
            self.remark(f"pruned {self._labels.name(trial.config)}{_in_which_search(trial.split)}")

    def tick(self, running: Sequence[Running], queued: int, waiting_for: str | None) -> None:
        now = time.monotonic()
        if self._has_table():
            if now - self._drawn >= _REDRAW_SECONDS:
                self._drawn = now
                self._draw(running, queued, waiting_for)
            return
        if waiting_for and not running:
            self._tell_of_wait(waiting_for)
        if self._shown and now - self._heartbeat >= _HEARTBEAT_SECONDS:
            self._heartbeat = now
            self._draw(running, queued, waiting_for)

    def _tell_of_wait(self, waiting_for: str) -> None:
        """Once for each cause, however its figures change. In a queue, waiting is no news to a quiet run."""
        cause = re.sub(r"[\d.,]+", "", waiting_for)
        if cause not in self._waits_told and (self._shown or not self._is_queued):
            self._waits_told.add(cause)
            self.notice(f"Waiting for {waiting_for}")

    def _draw(self, running: Sequence[Running], queued: int, waiting_for: str | None) -> None:
        footer = f"{self._tally()}, {len(running):,} running, {queued:,} pending"
        if self._seconds[None] and running:
            lefts = [self._seconds_left(one) or 0 for one in running]
            work = sum(lefts) + queued * statistics.fmean(self._seconds[None])
            footer += f"; about {format_duration(max(work / len(running), *lefts))} left"
        parts: list[RenderableType] = []
        if running:
            parts.append(self._remote_table(running) if self._is_queued else self._local_table(running))
        parts.append(plain(footer, "bold"))
        if waiting_for:
            parts.append(plain(f"Waiting for {waiting_for}", "dim"))
        self._stream.draw(*parts)

    def _local_table(self, running: Sequence[Running]) -> Table:
        rows = []
        for one in running:
            left = self._seconds_left(one)
            rows.append(
                (
                    *self._names(one.trial),
                    status_text("stopping" if one.is_stopping else "running"),
                    *_step_and_metrics(one.attempt),
                    format_memory(one.gpu, one.ram, one.gpu_budget) or "-",
                    format_duration(one.seconds),
                    "?" if left is None else format_duration(left),
                )
            )
        headers = ("config", "fold", "state", "step", "latest", "memory", "time", "left")
        return Table(headers, rows, headings=["config"], flexible=["latest"])

    def _remote_table(self, running: Sequence[Running]) -> Table:
        rows = [
            (*self._names(one.trial), one.other_host, *_step_and_metrics(one.attempt), format_duration(one.seconds))
            for one in running[:_MOST_REMOTE_ROWS]
        ]
        headers = ("config", "fold", "node", "step", "latest", "time")
        return Table(headers, rows, headings=["config"], flexible=["latest"])

    def _names(self, trial: TrialRef) -> tuple[str, str]:
        return self._labels.name(trial.config), self._labels.split(trial.split)

    def _note_duration(self, config: str, result: Result) -> None:
        if result.status == "done" and result.seconds is not None:
            for key in (config, None):
                self._seconds[key].append(result.seconds)

    def _seconds_left(self, running: Running) -> float | None:
        known = self._seconds.get(running.trial.config.id) or self._seconds[None]
        return max(0.0, statistics.fmean(known) - running.seconds) if known else None

    def _tally(self) -> str:
        return event_texts.tally_text(self._counts, len(self._trials))


def _in_which_search(split: SplitInfo) -> str:
    if split.is_of_refit:
        return " in the refit's search"
    if split.stage == "inner":
        return f" in outer {replace(split, inner_fold=None).describe()}"
    return ""


def _sequel_text(attempt: AttemptFolder, result: Result, again: Job) -> str:
    if result.sequel == "more room":
        spec = attempt.spec()
        return f"needs more than {format_budget(spec.gpu_budget or 0, spec.allocator_cap)}, and runs again."
    cause = (result.error or "").partition("\n")[0][:200]
    if result.sequel == "restart":
        return f"goes on from its checkpoint in a fresh process: {cause}."
    changes = ", ".join(f"{name}={value!r}" for name, value in again.overrides.items())
    return f"starts again with {changes}: {cause}.\n  {result.diagnosis}"


def _step_and_metrics(attempt: AttemptFolder) -> tuple[str, str]:
    report = attempt.last_report()
    return (str(report.step), format_metrics(report.metrics)) if report else ("-", "-")
