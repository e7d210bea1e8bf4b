"""The commands `status`, `cancel` and `logs`. They need only the run folder, so they work from any terminal."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer
from rich.console import Group, RenderableType
from rich.live import Live

from foldrunner.cli.json_output import as_document, print_json
from foldrunner.core.options.units import format_duration, format_memory, format_metrics
from foldrunner.core.scheduler.recovery import names_a_fault
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.logs import last_lines
from foldrunner.core.store.records import FAILED, OUT_OF_MEMORY, PREPARE
from foldrunner.core.store.states import TrialState, read_states
from foldrunner.core.system import quoted
from foldrunner.errors import ArgumentError, FolderError, listing, suggest
from foldrunner.results.caveats import caveats
from foldrunner.results.external_sets import external_sets, set_folders
from foldrunner.results.run import open_run
from foldrunner.results.terminal import Table, plain, status_text, terminal
from foldrunner.results.terminal.summary import summary_view
from foldrunner.results.time_left import seconds_left
from foldrunner.results.view import RunView
from foldrunner.search.stored import absent_objective

_MOST_ROWS = 40
_WATCH_SECONDS = 1.0
_DEEPEST_RUN = 3  # folders below the one that is listed; Hydra's are at multirun/DATE/TIME


def _row(state: TrialState, view: RunView, memory: dict[str, Any]) -> tuple[object, ...]:
    result = state.result
    metrics, seconds = format_metrics(result.metrics), result.seconds
    used = format_memory(result.peak_gpu_bytes, result.peak_ram_bytes)
    running = state.latest if state.status == "running" else None
    if running and (spec := running.spec_if_sound()):
        report, now = running.last_report(), memory.get(state.trial.id, {})
        metrics = f"step {report.step} {format_metrics(report.metrics)}" if report else ""
        seconds = time.time() - spec.started
        used = format_memory(now.get("gpu"), now.get("ram"), spec.gpu_budget)
    took = None if seconds is None else format_duration(seconds)
    label = view.labels.config(replace(state.trial.config, params=state.params))
    return (state.trial.id, label, status_text(state.status), metrics, used, took)


def _counts(view: RunView) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in Counter(one.status for one in view.states).items())


def _way_on(view: RunView) -> str:
    is_of_calls = view.manifest.task.is_isolated_call
    return "run the script again" if is_of_calls else f"foldrunner resume {quoted(view.folder.path)}"


def _status_view(view: RunView) -> RenderableType:
    folder, states, writer = view.folder, view.states, view.folder.writer()
    parts: list[RenderableType] = [plain(f"{folder.path}: {_counts(view)}", "bold")]
    left = seconds_left(view)
    if left is not None:
        parts.append(plain(f"About {format_duration(left)} left."))
    if folder.has_writer():
        if "jobs" in writer:
            jobs = listing(writer["jobs"]) or "jobs that are being submitted"
            parts.append(plain(f"On {folder.queue.name}, as {jobs}."))
        else:
            parts.append(plain(f"Running as process {writer.get('pid', '?')} on {writer.get('host', '?')}."))
        if writer.get("waiting_for"):
            parts.append(plain(f"Waiting for {writer['waiting_for']}"))
    elif message := absent_objective(view.selection, view.requested):  # resume would be refused
        parts.append(plain(message, "red"))
    elif view.problem:
        pass  # it is among the notes, and resuming would not mend it
    elif not view.ok or (view.manifest.only_folds and any(state.status == "pending" for state in states)):
        parts.append(plain(f"Not running. To go on: {_way_on(view)}"))
    for one in external_sets(view):
        parts.append(plain(f"Set {one.name}, in {one.folder.path}: {_counts(RunView(one.folder))}"))

    shown = states
    if len(states) > _MOST_ROWS:
        places = {"running": 0, **dict.fromkeys(FAILED, 1), "pruned": 3}
        shown = sorted(states, key=lambda state: places.get(state.status, 2))[:_MOST_ROWS]
    rows = [_row(state, view, writer.get("memory", {})) for state in shown]
    headers = ("trial", "config", "status", "metrics", "memory", "time")
    parts += ["", Table(headers, rows, headings=["config"], flexible=["metrics"])]
    if len(shown) < len(states):
        parts.append(plain(f"and {len(states) - len(shown):,} more trials: see --json"))
    if view.metric_names:
        parts += ["", summary_view(view, _MOST_ROWS)]
    notes = [plain(f"{state.trial.id}: {state.result.error}", "red") for state in shown if state.status in FAILED]
    for state in shown:
        diagnosis = state.result.diagnosis
        if diagnosis and (state.status in OUT_OF_MEMORY or names_a_fault(diagnosis)):
            notes.append(plain(f"{state.trial.id}: {diagnosis}", "yellow"))
    notes += [plain(note, "yellow") for note in (*writer.get("notices", []), *caveats(view, of_unfinished=False))]
    return Group(*parts, "", *notes) if notes else Group(*parts)


def _runs_under(path: Path, depth: int = _DEEPEST_RUN) -> Iterator[RunFolder]:
    try:
        inside = [Path(entry) for entry in os.scandir(path) if entry.is_dir() and not entry.name.startswith(".")]
    except OSError:
        return
    for folder in map(RunFolder, inside):
        if os.path.exists(folder.manifest_file):
            yield folder
        elif depth > 1:
            yield from _runs_under(folder.path, depth - 1)


def _listed(folder: RunFolder) -> dict[str, Any]:
    """Sums up one run of a listing. A damaged one must not hide the others."""
    called = time.strftime("%Y-%m-%d %H:%M", time.localtime(folder.manifest_file.stat().st_mtime))
    run: dict[str, Any] = {"dir": str(folder.path), "last_call": called}
    try:
        view = RunView(folder)
    except FolderError as error:
        return run | {"ok": False, "running": False, "trials": {}, "seconds_left": None, "error": str(error)}
    counts = Counter(state.status for state in view.states)
    return run | {"ok": view.ok, "running": folder.has_writer(), "trials": counts, "seconds_left": seconds_left(view)}


def _list_runs(parent: Path, folders: Sequence[RunFolder], as_json: bool) -> None:
    runs = [_listed(one) for one in sorted(folders, key=lambda one: -one.manifest_file.stat().st_mtime)]
    if as_json:
        print_json({"dir": str(parent), "runs": runs})
        return
    rows = []
    for run in runs:
        state = "done" if run["ok"] else "unfinished"
        if run["running"]:
            state = "running"
        trials = run.get("error") or ", ".join(f"{count:,} {status}" for status, count in run["trials"].items())
        left = None if run["seconds_left"] is None else format_duration(run["seconds_left"])
        rows.append((os.path.relpath(run["dir"], parent), run["last_call"], status_text(state), trials, left))
    terminal().print(Table(("run", "last call", "state", "trials", "left"), rows, flexible=["trials", "run"]))


def show_status(path: Path, watch: bool, as_json: bool) -> None:
    folder, console = RunFolder(path), terminal()
    inside = [] if os.path.exists(folder.manifest_file) else list(_runs_under(folder.path))
    if inside and not watch:
        _list_runs(folder.path, inside, as_json)
        return
    folder.manifest()
    if watch and console.is_terminal and not as_json:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            while folder.has_writer():
                live.update(_status_view(RunView(folder)), refresh=True)
                time.sleep(_WATCH_SECONDS)
    elif watch:
        shown = None
        while folder.has_writer():
            view = RunView(folder)
            statuses = [state.status for state in view.states]
            if not as_json and statuses != shown:
                console.print(_status_view(view), "")
                shown = statuses
            time.sleep(_WATCH_SECONDS)
    view = RunView(folder)
    if as_json:
        print_json(as_document(view))
    else:
        console.print(_status_view(view))
    has_failed = view.problem or any(state.status in FAILED for state in view.requested)
    ended_unfinished = watch and not view.ok
    raise typer.Exit(1 if has_failed or ended_unfinished else 0)


def cancel_run(path: Path) -> None:
    run = open_run(path)
    if not any(folder.has_writer() for folder in (RunFolder(path), *set_folders(RunFolder(path)))):
        print(f"{run.dir} is not running.")
        return
    run.cancel()
    print(f"Cancelled. To go on: {_way_on(RunView(RunFolder(run.dir)))}")


def choose_trial(states: list[TrialState], wanted: str | None) -> TrialState:
    """Finds the trial whose id contains `wanted`. Without that, prefers a failed trial, then a running one."""
    if wanted is None:
        return min(states, key=lambda state: (state.status not in FAILED, state.status != "running", not state.latest))
    exact = [state for state in states if wanted == state.trial.id]
    matches = exact or [state for state in states if wanted in state.trial.id]
    if not matches:
        raise ArgumentError(f"There is no trial {wanted!r}. {suggest(wanted, (state.trial.id for state in states))}")
    matches = [state for state in matches if not state.trial.is_prepare] or matches  # its id ends in r0f0 too
    if len(matches) > 1:
        lines = listing((state.trial.describe() for state in matches), separator="\n  ")
        raise ArgumentError(f"{wanted!r} fits several trials:\n  {lines}")
    return matches[0]


def _show_job_log(folder: RunFolder, state: TrialState, tail: int | None) -> None:
    """Prints the queue's log for a trial without an attempt. Its job may have failed early, as in a set-up line."""
    tasks = folder.queue.tasks([state.trial.id])
    log = tasks[-1].log() if tasks else None
    if log is None:
        raise ArgumentError(f"{state.trial.id} has not started, so it has no log.")
    print(f"{state.trial.describe()} has not started. The log of its {folder.queue.name} job: {log}", file=sys.stderr)
    print("\n".join(last_lines(log, tail, width=None)) if tail else log.read_text("utf-8", "replace").rstrip())


def show_log(path: Path, trial: str | None, number: int | None, tail: int | None, follow: bool) -> None:
    folder = RunFolder(path)
    view = RunView(folder)
    prepared = read_states(folder, view.manifest, only=[PREPARE]) if view.manifest.prepare else []
    state = choose_trial(view.states + prepared, trial)
    if state.latest is None:
        _show_job_log(folder, state, tail)
        return
    attempt = state.latest if number is None else state.folder.attempt(number)
    if not attempt.exists:
        raise ArgumentError(f"{state.trial.id} has no attempt {number}; its latest is {state.attempts}.")
    if not attempt.log.is_file():
        raise FolderError(f"The log {attempt.log} has been removed.")
    print(f"{state.trial.describe()}: {attempt.log}", file=sys.stderr)
    with open(attempt.log, "rb") as log:
        if tail:
            log.seek(0, 2)
            print(*last_lines(attempt.log, tail, width=None), sep="\n", flush=True)
        while True:
            result = attempt.result()
            has_ended = attempt.number != state.attempts or (result and result.code)
            going_on = follow and not has_ended and folder.has_writer()
            shutil.copyfileobj(log, sys.stdout.buffer)
            sys.stdout.buffer.flush()
            if not going_on:
                return
            time.sleep(0.2)
