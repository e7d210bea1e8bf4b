"""Tables for a terminal. Text from users is always shown as it is, never read as markup."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from foldrunner.safe_text import printable
from foldrunner.store.records import FAILED

_COLOURS = {"done": "green", "running": "cyan", "pending": "dim", "cancelled": "yellow"} | dict.fromkeys(FAILED, "red")


def plain(value: object, style: str = "") -> Text:
    return Text("" if value is None else printable(str(value)), style)


def status_text(status: str) -> Text:
    return plain(status, _COLOURS.get(status, ""))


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


def terminal() -> Console:
    return Console(highlight=False, width=None if sys.stdout.isatty() else 200)
