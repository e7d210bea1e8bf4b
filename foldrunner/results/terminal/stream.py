"""Where progress goes: lines on stderr, and below them a live table on a terminal or in a notebook."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live

from foldrunner.core.options.safe_text import printable
from foldrunner.results.terminal import plain

_NOTEBOOK_WIDTH = 110


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # rich would exit


class Stream:
    """A closed terminal never ends the run."""

    def __init__(self) -> None:
        self._console = _Console(stderr=True, highlight=False, force_jupyter=False)
        self._live: Live | None = None
        self._notebook: Any = None

    @property
    def has_table(self) -> bool:
        return bool(self._live or self._notebook)

    def open_table(self) -> None:
        """Does nothing in a log."""
        if Console().is_jupyter:
            from IPython.display import display  # type: ignore[import-not-found,unused-ignore]

            self._notebook = display(plain(""), display_id=True)  # type: ignore[no-untyped-call,unused-ignore]
        elif self._console.is_terminal and not self._console.is_dumb_terminal:
            self._live = Live(
                console=self._console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
            )
            self._live.start()

    def close_table(self) -> None:
        with _despite_closed_terminal():
            if self._live:
                self._live.stop()
            if self._notebook:
                self._notebook.update(plain(""))

    def draw(self, *parts: RenderableType) -> None:
        """In place of the last table, or in a log after it."""
        with _despite_closed_terminal():
            if self._live:
                self._live.update(Group(*parts), refresh=True)
            elif self._notebook:
                self._notebook.update(_NotebookView(*parts))
            else:
                self._console.print(Group(*parts))

    def say(self, text: str, style: str = "") -> None:
        with _despite_closed_terminal():
            if self._console.is_terminal:
                self._console.print(plain(text, style), soft_wrap=True)
            elif sys.stderr:
                print(printable(text), file=sys.stderr, flush=True)


class _NotebookView(Group):
    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None, **_: Any) -> dict[str, str]:
        console = Console(width=_NOTEBOOK_WIDTH, color_system=None, force_jupyter=False)
        with console.capture() as capture:
            console.print(self)
        return {"text/plain": capture.get()}


def _despite_closed_terminal() -> contextlib.suppress:
    return contextlib.suppress(OSError, ValueError)
