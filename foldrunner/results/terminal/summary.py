"""Lays out the table that a run ends with."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType

from foldrunner.core.options.units import format_metrics, format_number
from foldrunner.results.choices import pruning_note, selected_table
from foldrunner.results.tables import summary_table
from foldrunner.results.terminal import Table, plain
from foldrunner.results.view import SELECTED, RunView

_MOST_PRUNED_ROWS = 10


def summary_view(view: RunView, most: int | None = None) -> RenderableType:
    rows = summary_table(view).rows
    pruned = [row for row in rows if row["pruned"]]
    rows = [row for row in rows if not row["pruned"]] + pruned[:_MOST_PRUNED_ROWS]
    table = Table(
        ("config", "metric", "mean", "std", "95% interval", "done"),
        [_cells(view, row) for row in rows[:most]],
        headings=["config"],
        flexible=["metric"],
    )
    parts: list[RenderableType] = [table]
    left_out = len(rows) - len(rows[:most]) + len(pruned[_MOST_PRUNED_ROWS:])
    if left_out:
        parts.append(plain(f"and {left_out:,} more rows: see --json"))
    return Group(*parts, *_choices(view, most))


def _choices(view: RunView, most: int | None) -> Iterator[RenderableType]:
    """Shows what each outer split chose, what pruning saved, and the refit."""
    objective = view.selection.objective
    if view.is_nested:
        rows = []
        for state, row in zip(view.by_config[SELECTED.id], selected_table(view).rows[:most], strict=False):
            outer = format_number(row[f"metrics.{objective}"]) if f"metrics.{objective}" in row else state.status
            inner = format_number(row["inner_mean"]) if row["config"] else "-"
            rows.append((view.names.get(row["config"], "-"), view.labels.split(state.trial.split), inner, outer))
        yield ""
        yield Table(
            ("chosen config", "fold", f"inner {objective}", f"outer {objective}"), rows, headings=["chosen config"]
        )
    note = pruning_note(view)
    if note:
        yield plain(note)
    if view.refit and view.refit.status == "done":
        scores = format_metrics(view.refit.result.metrics, 4)
        on_test = f" On the test cases: {scores}." if view.refit.trial.split.val_size else ""
        yield plain(f"Refit with {view.names[view.refit.trial.config.id]}, in {view.refit.folder.work}.{on_test}")


def _cells(view: RunView, row: dict[str, Any]) -> tuple[object, ...]:
    mean = format_number(row["mean"]) if row["done"] else "-"
    std = interval = "-"
    if not math.isnan(row["std"]):
        std = format_number(row["std"])
    if not math.isnan(row["ci_low"]):
        interval = f"{format_number(row['ci_low'])} to {format_number(row['ci_high'])}"
    done = plain(f"{row['done']}/{row['planned']}", "" if row["done"] == row["planned"] else "red")
    if row["pruned"]:
        done = plain(f"{row['done']}/{row['planned']} pruned", "dim")
    return view.names[row["config"]], row["metric"], mean, std, interval, done
