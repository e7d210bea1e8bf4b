"""A data list in the one form that every reader gives, so that other code need not know the file's format."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from foldrunner.data.names import quoted

Row = dict[str, Any]


class Line(NamedTuple):
    """A row of a table, with the number under which the user finds it."""

    number: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")

    def cell(self, position: int) -> str:
        return self.cells[position] if position < len(self.cells) else ""

    def shown(self) -> str:
        return quoted(", ".join(filter(None, self.cells)))


@dataclass(frozen=True)
class DataList:
    path: Path
    format: Literal["csv", "json"]
    rows: list[Row]  # with paths as they are listed, so that moving the files changes nothing here
    place: Callable[[int], str]  # where a case is in the file, as in "row 7"
    splits: list[tuple[list[int], list[int]]] = field(default_factory=list)  # given as separate lists of cases
    test_rows: list[Row] = field(default_factory=list)
    unused_validation_rows: int = 0  # at the end of `test_rows`, as they are audited like them
    warnings: list[str] = field(default_factory=list)
    data_root: Path | None = None  # where relative paths start, if not at the list's folder
    splits_file: Path | None = None  # the splits that nnU-Net has for these cases

    @property
    def listed_test_rows(self) -> list[Row]:
        return self.test_rows[: len(self.test_rows) - self.unused_validation_rows]

    @property
    def root(self) -> Path:
        return (self.data_root or self.path.parent).absolute()
