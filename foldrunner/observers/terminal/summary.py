"""The table that a run ends with."""

from __future__ import annotations

from rich.console import Group, RenderableType

from foldrunner.observers.terminal import plain
from foldrunner.observers.terminal.narrow_tables import Table
from foldrunner.options.units import format_number
from foldrunner.results.tables import summary_table
from foldrunner.results.view import RunView


def summary_view(view: RunView, most: int | None = None) -> RenderableType:
    rows = summary_table(view).rows
    table = Table(
        ("config", "metric", "mean", "std", "95% interval", "done"),
        (
            (
                view.names[row["config"]],
                row["metric"],
                format_number(row["mean"]) if row["done"] else "-",
                format_number(row["std"]) if row["done"] > 1 else "-",
                f"{format_number(row['ci_low'])} to {format_number(row['ci_high'])}" if row["done"] > 1 else "-",
                plain(f"{row['done']}/{row['planned']}", "" if row["done"] == row["planned"] else "red"),
            )
            for row in rows[:most]
        ),
        headings=["config"],
        flexible=["metric"],
    )
    return (
        Group(table, plain(f"and {len(rows) - most:,} more rows: see --json")) if most and len(rows) > most else table
    )
