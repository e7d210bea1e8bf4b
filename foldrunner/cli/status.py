"""`status` and `cancel`. They start from the folder alone, so they work from any terminal."""

from __future__ import annotations

import time
from collections import Counter
from pathlib import Path
from typing import Any

import typer
from rich.console import Group, RenderableType
from rich.live import Live

from foldrunner.cli.json_output import as_document, print_json
from foldrunner.core.options.units import format_duration, format_memory, format_metrics
from foldrunner.core.scheduler.recovery import names_a_fault
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import FAILED, OUT_OF_MEMORY
from foldrunner.core.store.states import TrialState
from foldrunner.errors import listing
from foldrunner.results.caveats import caveats
from foldrunner.results.labels import Labels
from foldrunner.results.run import load_run
from foldrunner.results.terminal import plain, status_text, terminal
from foldrunner.results.terminal.narrow_tables import Table
from foldrunner.results.terminal.summary import summary_view
from foldrunner.results.view import RunView
from foldrunner.search.earlier_selection import absent_objective

_MOST_ROWS = 40
_WATCH_SECONDS = 1.0


def _row(state: TrialState, labels: Labels, memory: dict[str, Any]) -> tuple[object, ...]:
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
    return (state.trial.id, labels.config(state.trial.config), status_text(state.status), metrics, used, took)


def _status_view(view: RunView) -> RenderableType:
    folder, states, writer = view.folder, view.states, view.folder.writer()
    labels = view.labels
    counts = ", ".join(f"{count:,} {status}" for status, count in Counter(state.status for state in states).items())
    parts: list[RenderableType] = [plain(f"{folder.path}: {counts}", "bold")]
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
    elif not view.ok or (view.manifest.only_folds and any(state.status == "pending" for state in states)):
        parts.append(plain(f"Not running. To go on: foldrunner resume {folder.path}"))

    shown = states
    if len(states) > _MOST_ROWS:
        places = {"running": 0, **dict.fromkeys(FAILED, 1), "pruned": 3}
        shown = sorted(states, key=lambda state: places.get(state.status, 2))[:_MOST_ROWS]
    rows = [_row(state, labels, writer.get("memory", {})) for state in shown]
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


def show_status(path: Path, watch: bool, as_json: bool) -> None:
    folder, console = RunFolder(path), terminal()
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
    has_failed = any(state.status in FAILED for state in view.requested)
    ended_unfinished = watch and not view.ok
    raise typer.Exit(1 if has_failed or ended_unfinished else 0)


def cancel_run(path: Path) -> None:
    run = load_run(path)
    if not RunFolder(path).has_writer():
        print(f"{run.dir} is not running.")
        return
    run.cancel()
    print(f"Cancelled. To go on: foldrunner resume {run.dir}")
