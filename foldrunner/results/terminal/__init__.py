"""What a terminal shows. Text from users is always shown as it is, never read as markup."""

from __future__ import annotations

import sys

from rich.console import Console
from rich.text import Text

from foldrunner.core.options.safe_text import printable
from foldrunner.core.store.records import FAILED

_COLOURS = {"done": "green", "running": "cyan", "pending": "dim", "pruned": "dim", "cancelled": "yellow"}
_COLOURS |= dict.fromkeys(FAILED, "red")


def plain(value: object, style: str = "") -> Text:
    return Text("" if value is None else printable(str(value)), style)


def status_text(status: str) -> Text:
    return plain(status, _COLOURS.get(status, ""))


def terminal() -> Console:
    return Console(highlight=False, width=None if sys.stdout.isatty() else 200)
