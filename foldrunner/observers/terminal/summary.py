"""The table that a run ends with."""

from __future__ import annotations

from typing import Any

from rich.console import Group, RenderableType

from foldrunner.observers.terminal import plain
from foldrunner.observers.terminal.narrow_tables import Table
from foldrunner.options.units import format_number
from foldrunner.results.interval_notes import note_on_intervals
from foldrunner.results.tables import summary_table
from foldrunner.results.view import RunView


def summary_view(view: RunView, most: int | None = None) -> RenderableType:
    rows = summary_table(view).rows
    table = Table(
        ("config", "metric", "mean", "std", "95% interval", "done"),
        [_cells(view, row) for row in rows[:most]],
        headings=["config"],
        flexible=["metric"],
    )
    parts: list[RenderableType] = [table]
    if most and len(rows) > most:
        parts.append(plain(f"and {len(rows) - most:,} more rows: see --json"))
    note = note_on_intervals(rows[:most])
    if note:
        parts.append(plain(note, "dim"))
    return Group(*parts)


def _cells(view: RunView, row: dict[str, Any]) -> tuple[object, ...]:
    mean = format_number(row["mean"]) if row["done"] else "-"
    std = interval = "-"
    if row["done"] > 1:
        std = format_number(row["std"])
        interval = f"{format_number(row['ci_low'])} to {format_number(row['ci_high'])}"
    done = plain(f"{row['done']}/{row['planned']}", "" if row["done"] == row["planned"] else "red")
    return view.names[row["config"]], row["metric"], mean, std, interval, done
