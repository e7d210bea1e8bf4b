"""Shows a run as it goes, on stderr: a live table on a terminal or in a notebook, plain lines in a log."""

from __future__ import annotations

import contextlib
import statistics
import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live

from foldrunner import display
from foldrunner.display import plain
from foldrunner.scheduler.attempt import Attempt
from foldrunner.scheduler.gpus import GpuPool
from foldrunner.scheduler.recovery import Job
from foldrunner.store.logs import last_lines, printable
from foldrunner.store.records import FAILED, OUT_OF_MEMORY, Manifest, Report, Result
from foldrunner.store.states import TrialState
from foldrunner.units import format_duration, format_size, plural

_REDRAW_SECONDS = 0.5
_HEARTBEAT_SECONDS = 300.0  # of a log, which has no table
_TAIL_LINES = 15
_RECENT = 20
_STARTUP_WORTH_A_WORD = 3.0  # seconds


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # rich would exit, but a closed terminal must not end the run


class Progress:
    """With `shown=False`, only failures and notices."""

    def __init__(self, *, shown: bool) -> None:
        self._shown = shown
        self._console = _Console(stderr=True, highlight=False, force_jupyter=False)
        self._live: Live | None = None
        self._notebook: Any = None
        self._counts: Counter[str] = Counter()
        self._total = 0
        self._startup = self._busy = 0.0
        self._configs: set[str] = set()
        self._splits: set[str] = set()
        self._seconds: dict[str | None, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT))  # None: any config
        self._drawn = self._heartbeat = time.monotonic()
        self._told_of_wait = False

    def expect(self, manifest: Manifest, jobs: Sequence[Job], kept: Sequence[TrialState]) -> None:
        self._manifest = manifest
        self._labels = display.Labels(manifest.configs, manifest.splits)
        for trial in [job.trial for job in jobs] + [state.trial for state in kept]:
            self._total += 1
            self._configs.add(trial.config.id)
            self._splits.add(trial.split.name)
        for state in kept:
            self._counts[state.status] += 1
            self._note_duration(state.trial.config.id, state.result)

    def __enter__(self) -> Progress:
        if self._shown and Console().is_jupyter:
            from IPython.display import display as show  # type: ignore[import-not-found,unused-ignore]

            self._notebook = show(plain(""), display_id=True)  # type: ignore[no-untyped-call,unused-ignore]
        elif self._shown and self._console.is_terminal and not self._console.is_dumb_terminal:
            self._live = Live(
                console=self._console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
            )
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        with _despite_closed_terminal():
            if self._live:
                self._live.stop()
            if self._notebook:
                self._notebook.update(plain(""))
        if self._shown:
            self._say(self._tally())
            self._mention_startup()

    def _mention_startup(self) -> None:
        is_spawn = self._manifest.options["start_method"] == "spawn"
        if is_spawn and self._startup > max(self._busy / 3, _STARTUP_WORTH_A_WORD) and self._total > 1:
            self._say(
                f"Starting processes took {self._startup / self._busy:.0%} of the trials' time. "
                'start_method="forkserver" imports the libraries only once.'
            )

    def _say(self, text: str, style: str = "") -> None:
        with _despite_closed_terminal():
            if self._console.is_terminal:
                self._console.print(plain(text, style), soft_wrap=True)
            elif sys.stderr:
                print(printable(text), file=sys.stderr, flush=True)

    def announce(self, folder: Path, pool: GpuPool | None) -> None:
        if not self._shown:
            return
        configs, splits = len(self._configs), len(self._splits)
        grid = f"{plural(configs, 'config')} x {plural(splits, 'split')} = " if configs * splits == self._total else ""
        self._say(f"{grid}{plural(self._total, 'trial')} in {folder}", "bold")
        if kept := self._counts.total():
            self._say(f"Resuming: {self._counts['done']:,} done already, {self._total - kept:,} to run.")
        if earlier := sum(not config.requested for config in self._manifest.configs):
            self._say(f"The tables also keep the results of {plural(earlier, 'config')} from earlier calls.")
        if pool is None:
            self._say("Trials run on the CPU.")
            return
        budget = min(filter(None, pool.fixed_budgets.values()), default=None)
        terms = "each with its cards to itself"
        if budget or self._manifest.options["gpu_memory"]:
            terms = f"with {format_size(budget) if budget else 'a measured budget'} each, watched through NVML"
        self._say(f"Trials run on {plural(len(pool.driver.cards), 'GPU')}, {terms}.")

    def notice(self, message: str) -> None:
        self._say(message, "yellow")

    def started(self, attempt: Attempt) -> None:
        self._told_of_wait = False
        if self._shown and not (self._live or self._notebook):
            again = f", attempt {attempt.spec.number}" if attempt.spec.number > 1 else ""
            self._say(f"started {attempt.job.trial.describe()}{again}")

    def ended(self, attempt: Attempt, result: Result, again: Job | None) -> None:
        trial = attempt.job.trial
        self._startup += result.startup_seconds or 0
        self._busy += result.seconds or 0
        if not again and not trial.is_prepare:
            self._counts[result.status] += 1
            self._note_duration(trial.config.id, result)
        if again and result.sequel:
            if self._shown or result.sequel == "on_oom":
                self._say(f"{trial.describe()} {_sequel_text(attempt, result, again)}", "yellow")
        elif result.status in FAILED:
            self._say(f"{result.status} {trial.describe()}, attempt {attempt.spec.number}: {result.error}", "red")
            if result.status in OUT_OF_MEMORY or (result.diagnosis or "").startswith("leak"):
                self._say(f"  {result.diagnosis}", "yellow")
            for line in last_lines(attempt.folder.log, _TAIL_LINES):
                self._say(f"  | {line}")
            self._say(f"  log: {attempt.folder.log}" + ("\n  It will be tried again." if again else ""))
        elif self._shown and result.status == "done":
            took = format_duration(result.seconds or 0)
            self._say(f"done {trial.describe()} in {took} {display.metrics_text(result.metrics, 4)}".rstrip())

    def tick(self, running: Sequence[Attempt], queued: int, waiting_for: str | None) -> None:
        now = time.monotonic()
        has_table = self._live or self._notebook
        if waiting_for and not running and not self._told_of_wait and not has_table:
            self._told_of_wait = True
            self.notice(f"Waiting for {waiting_for}")
        if has_table and now - self._drawn >= _REDRAW_SECONDS:
            self._drawn = now
            view = self._view(running, queued, waiting_for)
            with _despite_closed_terminal():
                if self._live:
                    self._live.update(view, refresh=True)
                else:
                    self._notebook.update(view)
        elif self._shown and not has_table and now - self._heartbeat >= _HEARTBEAT_SECONDS:
            self._heartbeat = now
            with _despite_closed_terminal():
                self._console.print(self._view(running, queued, waiting_for))

    def _view(self, running: Sequence[Attempt], queued: int, waiting_for: str | None) -> RenderableType:
        rows, lefts = [], []
        for attempt in running:
            trial, report, left = attempt.job.trial, attempt.folder.last_report(), self._left(attempt)
            lefts.append(left)
            rows.append(
                (
                    self._labels.config(trial.config) or trial.config.id,
                    self._labels.split(trial.split),
                    display.status_text("stopping" if attempt.stopped else "running"),
                    _step(report),
                    display.metrics_text(report.metrics) if report else "-",
                    display.memory_text(attempt.usage.gpu, attempt.usage.ram, attempt.spec.gpu_budget) or "-",
                    format_duration(attempt.seconds),
                    "?" if left is None else format_duration(left),
                )
            )
        headers = ("config", "fold", "state", "step", "latest", "memory", "time", "left")
        footer = f"{self._tally()}, {len(running)} running, {queued:,} pending"
        if self._seconds[None] and running:
            work = sum(left or 0 for left in lefts) + queued * statistics.fmean(self._seconds[None])
            footer += f"; about {format_duration(max(work / len(running), *(left or 0 for left in lefts)))} left"
        parts = [display.table(headers, rows, flexible=("config", "latest"))] if rows else []
        waiting = [plain(f"Waiting for {waiting_for}", "dim")] if waiting_for else []
        return _View(*parts, plain(footer, "bold"), *waiting)

    def _note_duration(self, config: str, result: Result) -> None:
        if result.status == "done" and result.seconds is not None:
            for key in (config, None):
                self._seconds[key].append(result.seconds)

    def _left(self, attempt: Attempt) -> float | None:
        known = self._seconds.get(attempt.job.trial.config.id) or self._seconds[None]
        return max(0.0, statistics.fmean(known) - attempt.seconds) if known else None

    def _tally(self) -> str:
        others = [f", {count:,} {status}" for status, count in self._counts.items() if status != "done"]
        return f"{self._counts['done']:,} of {self._total:,} done{''.join(others)}"


class _View(Group):
    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None, **_: Any) -> dict[str, str]:
        console = Console(width=110, color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(self)
        return {"text/plain": capture.get()}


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


def _despite_closed_terminal() -> contextlib.suppress:
    return contextlib.suppress(OSError, ValueError)
