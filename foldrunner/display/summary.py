"""The table that a run ends with."""

from __future__ import annotations

from rich.console import Group, RenderableType

from foldrunner.display import plain
from foldrunner.display.tables import Table
from foldrunner.results.snapshot import Snapshot
from foldrunner.results.tables import summary_table
from foldrunner.units import format_number


def summary_view(snapshot: Snapshot, most: int | None = None) -> RenderableType:
    rows = summary_table(snapshot).rows
    view = Table(
        ("config", "metric", "mean", "std", "95% interval", "done"),
        (
            (
                snapshot.names[row["config"]],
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
    return Group(view, plain(f"and {len(rows) - most:,} more rows: see --json")) if most and len(rows) > most else view
