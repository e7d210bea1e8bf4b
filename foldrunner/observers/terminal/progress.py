"""Shows what the scheduler in this process does."""

from __future__ import annotations

import statistics
import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from pathlib import Path

from foldrunner.observers.terminal import event_texts, plain, status_text
from foldrunner.observers.terminal.narrow_tables import Table
from foldrunner.observers.terminal.stream import Stream
from foldrunner.options.units import format_duration, format_memory, format_metrics, format_size, plural
from foldrunner.results.labels import Labels
from foldrunner.scheduler.attempt import Attempt
from foldrunner.scheduler.gpu_pool import GpuPool
from foldrunner.scheduler.recovery import Job
from foldrunner.store.records import FAILED, Manifest, Report, Result, TrialRef
from foldrunner.store.states import TrialState

_REDRAW_SECONDS = 0.5
_HEARTBEAT_SECONDS = 300.0  # of a log, which has no table
_RECENT = 20
_STARTUP_WORTH_A_WORD = 3.0  # seconds


class Progress:
    """With `shown=False`, only failures and notices."""

    def __init__(self, *, shown: bool) -> None:
        self._shown = shown
        self._stream = Stream()
        self._failures = event_texts.Failures(self._stream)
        self._counts: Counter[str] = Counter()
        self._trials: list[TrialRef] = []
        self._startup = self._busy = 0.0
        self._seconds: dict[str | None, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT))  # None: any config
        self._drawn = self._heartbeat = time.monotonic()
        self._told_of_wait = False

    def expect(self, manifest: Manifest, jobs: Sequence[Job], kept: Sequence[TrialState]) -> None:
        self._manifest = manifest
        self._labels = Labels(manifest.configs, manifest.splits)
        self._trials += [job.trial for job in jobs] + [state.trial for state in kept]
        for state in kept:
            self._counts[state.status] += 1
            self._note_duration(state.trial.config.id, state.result)

    def __enter__(self) -> Progress:
        if self._shown:
            self._stream.open_table()
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close_table()
        if self._shown:
            self._stream.say(self._tally())
            self._mention_startup()

    def _mention_startup(self) -> None:
        is_spawn = self._manifest.options["start_method"] == "spawn"
        if is_spawn and self._startup > max(self._busy / 3, _STARTUP_WORTH_A_WORD) and len(self._trials) > 1:
            self._stream.say(
                f"Starting processes took {self._startup / self._busy:.0%} of the trials' time. "
                'start_method="forkserver" imports the libraries only once.'
            )

    def announce(self, folder: Path, pool: GpuPool | None) -> None:
        if not self._shown:
            return
        self._stream.say(f"{event_texts.grid_text(self._trials)} in {folder}", "bold")
        if kept := self._counts.total():
            self._stream.say(f"Resuming: {self._counts['done']:,} done already, {len(self._trials) - kept:,} to run.")
        if earlier := sum(not config.requested for config in self._manifest.configs):
            self._stream.say(f"The tables also keep the results of {plural(earlier, 'config')} from earlier calls.")
        if pool is None:
            self._stream.say("Trials run on the CPU.")
            return
        budget = min(filter(None, pool.fixed_budgets.values()), default=None)
        terms = "each with its cards to itself"
        if budget or self._manifest.options["gpu_memory"]:
            terms = f"with {format_size(budget) if budget else 'a measured budget'} each, watched through NVML"
        self._stream.say(f"Trials run on {plural(len(pool.driver.cards), 'GPU')}, {terms}.")

    def notice(self, message: str) -> None:
        self._stream.say(message, "yellow")

    def started(self, attempt: Attempt) -> None:
        self._told_of_wait = False
        if self._shown and not self._stream.has_table:
            again = f", attempt {attempt.spec.number}" if attempt.spec.number > 1 else ""
            self._stream.say(f"started {attempt.job.trial.describe()}{again}")

    def ended(self, attempt: Attempt, result: Result, again: Job | None) -> None:
        trial = attempt.job.trial
        self._startup += result.startup_seconds or 0
        self._busy += result.seconds or 0
        if not again and not trial.is_prepare:
            self._counts[result.status] += 1
            self._note_duration(trial.config.id, result)
        if again and result.sequel:
            if self._shown or result.sequel == "on_oom":
                self._stream.say(f"{trial.describe()} {_sequel_text(attempt, result, again)}", "yellow")
        elif result.status in FAILED:
            self._failures.tell(trial, result, attempt.folder)
            if again:
                self._stream.say("  It will be tried again.")
        elif self._shown and result.status == "done":
            self._stream.say(event_texts.done_text(trial, result))

    def tick(self, running: Sequence[Attempt], queued: int, waiting_for: str | None) -> None:
        now = time.monotonic()
        has_table = self._stream.has_table
        if waiting_for and not running and not self._told_of_wait and not has_table:
            self._told_of_wait = True
            self.notice(f"Waiting for {waiting_for}")
        if has_table and now - self._drawn >= _REDRAW_SECONDS:
            self._drawn = now
            self._draw(running, queued, waiting_for)
        elif self._shown and not has_table and now - self._heartbeat >= _HEARTBEAT_SECONDS:
            self._heartbeat = now
            self._draw(running, queued, waiting_for)

    def _draw(self, running: Sequence[Attempt], queued: int, waiting_for: str | None) -> None:
        rows, lefts = [], []
        for attempt in running:
            trial, report, left = attempt.job.trial, attempt.folder.last_report(), self._left(attempt)
            lefts.append(left)
            rows.append(
                (
                    self._labels.config(trial.config) or trial.config.id,
                    self._labels.split(trial.split),
                    status_text("stopping" if attempt.stopped else "running"),
                    _step(report),
                    format_metrics(report.metrics) if report else "-",
                    format_memory(attempt.usage.gpu, attempt.usage.ram, attempt.spec.gpu_budget) or "-",
                    format_duration(attempt.seconds),
                    "?" if left is None else format_duration(left),
                )
            )
        headers = ("config", "fold", "state", "step", "latest", "memory", "time", "left")
        footer = f"{self._tally()}, {len(running)} running, {queued:,} pending"
        if self._seconds[None] and running:
            work = sum(left or 0 for left in lefts) + queued * statistics.fmean(self._seconds[None])
            footer += f"; about {format_duration(max(work / len(running), *(left or 0 for left in lefts)))} left"
        parts = [Table(headers, rows, headings=["config"], flexible=["latest"])] if rows else []
        waiting = [plain(f"Waiting for {waiting_for}", "dim")] if waiting_for else []
        self._stream.draw(*parts, plain(footer, "bold"), *waiting)

    def _note_duration(self, config: str, result: Result) -> None:
        if result.status == "done" and result.seconds is not None:
            for key in (config, None):
                self._seconds[key].append(result.seconds)

    def _left(self, attempt: Attempt) -> float | None:
        known = self._seconds.get(attempt.job.trial.config.id) or self._seconds[None]
        return max(0.0, statistics.fmean(known) - attempt.seconds) if known else None

    def _tally(self) -> str:
        return event_texts.tally_text(self._counts, len(self._trials))


def _sequel_text(attempt: Attempt, result: Result, again: Job) -> str:
    if result.sequel == "more room":
        return f"needs more than {format_size(attempt.spec.gpu_budget)}, and runs again."
    cause = (result.error or "").partition("\n")[0][:200]
    if result.sequel == "restart":
        return f"goes on from its checkpoint in a fresh process: {cause}."
    changes = ", ".join(f"{name}={value!r}" for name, value in again.overrides.items())
    return f"starts again with {changes}: {cause}.\n  {result.diagnosis}"


def _step(report: Report | None) -> str:
    return "-" if report is None else str(report.step)
