"""Tables that stay legible in a narrow terminal, where a number cut in two would be misread."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table as Grid
from rich.text import Text

from foldrunner.observers.terminal import plain

_GAP = 2


class Table:
    """A column that is empty throughout is left out.

    Args:
        headings: Columns that, where room is short, move to a line of their own above the rows that share them.
        flexible: Columns that then wrap, at spaces if they can.
    """

    def __init__(
        self,
        headers: Sequence[str],
        rows: Iterable[Sequence[object]],
        *,
        headings: Sequence[str] = (),
        flexible: Sequence[str] = (),
    ) -> None:
        self._headers, self._headings, self._flexible = headers, headings, flexible
        self._rows = [[cell if isinstance(cell, Text) else plain(cell) for cell in row] for row in rows]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        used = [at for at in range(len(self._headers)) if not self._rows or any(row[at] for row in self._rows)]
        widths = {at: max(map(cell_len, self._texts(at))) for at in used}
        is_short = _total(widths) > options.max_width
        lifted = [at for at in used if is_short and self._headers[at] in self._headings]
        widths = self._narrowed({at: widths[at] for at in used if at not in lifted}, options.max_width)

        yield _grid(widths, [[plain(header, "bold") for header in self._headers]])
        yield Text(("-" if options.ascii_only else "─") * min(_total(widths), options.max_width))
        for names, rows in itertools.groupby(self._rows, lambda row: [row[at].plain for at in lifted]):
            if any(names):
                yield plain(" vs ".join(names), "bold")
            yield _grid(widths, rows)

    def _texts(self, column: int) -> list[str]:
        return [self._headers[column], *(row[column].plain for row in self._rows)]

    def _narrowed(self, widths: dict[int, int], room: int) -> dict[int, int]:
        """First down to each flexible column's longest word, and only then further."""
        flexible = [at for at in widths if self._headers[at] in self._flexible]
        words = {at: max(cell_len(word) for text in self._texts(at) for word in text.split()) for at in flexible}
        for least in (words, dict.fromkeys(flexible, 8)):
            for at in flexible:
                widths[at] -= max(0, min(_total(widths) - room, widths[at] - least[at]))
        return widths


def _total(widths: dict[int, int]) -> int:
    return sum(widths.values()) + _GAP * (len(widths) - 1)


def _grid(widths: dict[int, int], rows: Iterable[Sequence[Text]]) -> Grid:
    grid = Grid.grid()
    for at, width in widths.items():
        if at != min(widths):
            grid.add_column(width=_GAP)
        grid.add_column(width=width, overflow="fold")
    for row in rows:
        grid.add_row(*[cell for at in widths for cell in ("", row[at])][1:])
    return grid
