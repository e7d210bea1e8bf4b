"""A data list, whatever file it came from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Row = dict[str, Any]


@dataclass(frozen=True)
class DataList:
    path: Path
    format: Literal["csv", "json"]
    rows: list[Row]  # with paths as they are listed, so that moving the files changes nothing here
    place: Callable[[int], str]  # where a case is in the file, as in "row 7"
    splits: list[tuple[list[int], list[int]]] = field(default_factory=list)  # given as separate lists of cases
    test_rows: list[Row] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
