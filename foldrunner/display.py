"""Tables for a terminal. Text from users is always shown as it is, never read as markup."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from foldrunner.store.logs import printable
from foldrunner.store.records import FAILED, Config, SplitInfo
from foldrunner.units import format_size

_COLOURS = {"done": "green", "running": "cyan", "pending": "dim", "cancelled": "yellow"} | dict.fromkeys(FAILED, "red")


def plain(value: object, style: str = "") -> Text:
    return Text("" if value is None else printable(str(value)), style)


def status_text(status: str) -> Text:
    return plain(status, _COLOURS.get(status, ""))


def number(value: float) -> str:
    return f"{value:.4f}" if 0.01 <= abs(value) < 1000 or not math.isfinite(value) else f"{value:.4g}"


def metrics_text(metrics: Mapping[str, float], most: int = 2) -> str:
    return " ".join(f"{name}={number(value)}" for name, value in list(metrics.items())[:most])


def memory_text(gpu: int | None, ram: int | None, budget: int | None = None) -> str:
    """GPU memory where that is known, else host memory."""
    if gpu is not None:
        return f"{gpu / 2**30:.1f}" + (f"/{budget / 2**30:.1f}" if budget else "") + " GiB GPU"
    return format_size(ram) if ram else ""


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], flexible: Sequence[str] = ()) -> Table:
    """Only `flexible` columns give way in a narrow terminal. A column that is empty throughout is left out."""
    cells = [[cell if isinstance(cell, Text) else plain(cell) for cell in row] for row in rows]
    used = [index for index in range(len(headers)) if not cells or any(row[index] for row in cells)]
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 1, 0, 0))
    for index in used:
        result.add_column(plain(headers[index]), no_wrap=headers[index] not in flexible, overflow="fold")
    for row in cells:
        result.add_row(*(row[index] for index in used))
    return result


class Labels:
    """Short names for a run's configs and splits."""

    def __init__(self, configs: Sequence[Config], splits: Sequence[SplitInfo]) -> None:
        first = configs[0].params if configs else {}
        names = {name for config in configs for name in config.params}
        self._varying = {
            name
            for name in names
            if any(repr(config.params.get(name, ...)) != repr(first.get(name, ...)) for config in configs)
        }
        self._repeated = any(split.repeat for split in splits)

    def config(self, config: Config) -> str:
        return " ".join(f"{name}={value}" for name, value in config.params.items() if name in self._varying)

    def split(self, split: SplitInfo) -> str:
        return f"{split.repeat}/{split.fold}" if self._repeated else str(split.fold)


def summary(rows: Sequence[Mapping[str, Any]], configs: Sequence[Config], labels: Labels) -> Table:
    names = {config.id: labels.config(config) or config.id for config in configs}
    return table(
        ("config", "metric", "mean", "std", "95% interval", "done"),
        (
            (
                names[row["config"]] + (" (mixed)" if row["mixed"] else ""),
                row["metric"],
                number(row["mean"]),
                number(row["std"]),
                f"{number(row['ci_low'])} to {number(row['ci_high'])}",
                plain(f"{row['done']}/{row['planned']}", "" if row["done"] == row["planned"] else "red"),
            )
            for row in rows
        ),
        flexible=("config", "metric"),
    )
