"""From lines of cells to cases: finds the header, and refuses rows that are not cases."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from foldrunner.errors import DataError
from foldrunner.plan.datalists import columns, files
from foldrunner.plan.datalists.model import DataList
from foldrunner.plan.names import is_file_name, is_fold_name, is_id_name, quoted, simplified

MOST_TITLE_ROWS = 50
_SAMPLE_ROWS = 200
_MONAI_KEYS = ("image", "label")
_TOTALS = ("total", "totals", "grandtotal", "sum", "mean", "average")


class Line(NamedTuple):
    number: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")

    def cell(self, position: int) -> str:
        return self.cells[position] if position < len(self.cells) else ""

    def shown(self) -> str:
        return quoted(", ".join(filter(None, self.cells)))


def read_table(path: Path, lines: list[Line], separator: str | None) -> DataList:
    """`separator` is `None` for a sheet, whose rows end at their last value."""
    if len(lines) < 2:
        raise DataError(f"{path} has no cases. It needs a row of column names, and a row per case below it.")
    at = _find_header(lines)
    header, body = lines[at], lines[at + 1 :]
    if not body:
        raise DataError(f"{path} has no cases below the column names in row {header.number}. Add a row per case.")
    files.refuse_many(path, len(body))
    _refuse_case_as_header(path, header, body[0])
    names = _column_names(path, header, body)
    _refuse_other_rows(path, header, body, ragged=separator is None)

    numbers = [line.number for line in body]
    values, warnings = [], []
    if any(line.filled >= max(2, header.filled - 1) for line in lines[:at]):  # wide enough to be part of the table
        warnings.append(
            f"{path}: the column names are taken from row {header.number}, {header.shown()}, and the rows above it "
            "are left out. Remove those rows, or name every column in the first."
        )
    for position, name in names.items():
        column, doubt = columns.read_column(name, [line.cell(position) for line in body], separator)
        values.append(column)
        if doubt:
            warnings.append(f"{path}, row {numbers[doubt.case]}: column {quoted(name)} stays text, as {doubt.reason}")
    rows = [dict(zip(names.values(), row, strict=True)) for row in zip(*values, strict=True)]
    return DataList(path, "csv", rows, lambda index: f"row {numbers[index]}", warnings=warnings)


def has_known_header(lines: list[Line]) -> bool:
    return _has_known_name(lines[_find_header(lines)])


def _has_known_name(line: Line) -> bool:
    return any(
        simplified(cell) in _MONAI_KEYS or is_fold_name(cell) or is_id_name(cell)
        for cell in line.cells
        if not re.search(r"\d|:$", cell)
    )


def _has_values(line: Line) -> bool:
    return any(is_file_name(cell) or re.search(r"\d", cell) for cell in line.cells)


def _find_header(lines: list[Line]) -> int:
    """A title is narrower than the table. Of the wide rows without values, the fullest holds the names."""
    sample = lines[:_SAMPLE_ROWS]
    width = sorted(line.filled for line in sample[len(sample) // 2 :])[len(sample) // 4]
    wide = [at for at, line in enumerate(lines[:MOST_TITLE_ROWS]) if line.filled > width / 2 or _is_indexed(line)]
    if not wide:
        return 0
    best = wide[0]
    for at in wide[1:]:
        line, rival = lines[at], lines[best]
        if any(is_file_name(cell) or columns.is_number(cell) for cell in line.cells):
            continue
        is_fuller = line.filled > rival.filled + _is_indexed(rival)
        starts_block = line.number > lines[at - 1].number + 1 and not _has_values(line)
        known, rival_known = _has_known_name(line), _has_known_name(rival)
        if (is_fuller and (known or not rival_known)) or (starts_block and known and not rival_known):
            best = at
    return best


def _is_indexed(line: Line) -> bool:
    """pandas and R leave the name of their first column empty."""
    return len(line.cells) > 1 and not line.cells[0] and all(line.cells[1:])


def _refuse_case_as_header(path: Path, header: Line, first: Line) -> None:
    def is_alike(name: str, value: str) -> bool:
        shape = re.sub(r"\d", "0", name)
        return "0" in shape and shape == re.sub(r"\d", "0", value)

    pairs = list(zip(header.cells, first.cells, strict=False))
    has_file = any(is_file_name(name) and Path(name).suffix == Path(value).suffix for name, value in pairs)
    if has_file or (not _has_known_name(header) and any(is_alike(*pair) for pair in pairs)):
        raise DataError(
            f"{path}, row {header.number} looks like a case, not like column names: {header.shown()}. "
            "Put a row with a name for every column above the cases."
        )


def _column_names(path: Path, header: Line, body: list[Line]) -> dict[int, str]:
    names = {}
    for position in range(max(len(header.cells), *(len(line.cells) for line in body))):
        name = unicodedata.normalize("NFC", " ".join(header.cell(position).split()))
        if name:
            names[position] = name.lower() if name.lower() in _MONAI_KEYS else name
        elif stray := next((line for line in body if line.cell(position)), None):
            if position > 0:
                raise DataError(
                    f"{path}, row {stray.number} has {quoted(stray.cells[position])} in column {position + 1}, which "
                    f"has no name in row {header.number}. Name the column, or quote a value that holds the separator."
                )
            names[position] = "index"
    name, count = Counter(names.values()).most_common(1)[0]
    if count > 1:
        raise DataError(f"{path}, row {header.number} has {count} columns called {quoted(name)}. Rename or remove one.")
    return names


def _refuse_other_rows(path: Path, header: Line, body: list[Line], ragged: bool) -> None:
    def refuse(line: Line, what: str, remedy: str = "Remove it") -> None:
        raise DataError(f"{path}, row {line.number} {what}: {line.shown()}. {remedy}.")

    if _is_units(body[0], body[1:_SAMPLE_ROWS]):
        refuse(body[0], "looks like units or a second header, not like a case")
    labels = [simplified(next(filter(None, line.cells))) for line in body[-_SAMPLE_ROWS:]]
    if labels[-1] in _TOTALS and labels.count(labels[-1]) == 1:
        refuse(body[-1], "looks like totals, not like a case")
    width = max(position for position, name in enumerate(header.cells) if name) + 1
    for line in body:
        if line.cells == header.cells:
            refuse(line, "repeats the column names")
        if len(line.cells) < width and not ragged:
            refuse(line, f"has {len(line.cells)} of the {width} columns", "Complete it, or remove it if it is no case")


def _is_units(first: Line, others: list[Line]) -> bool:
    """Words, or nothing, above every column of numbers."""
    above_numbers = [
        cell
        for position, cell in enumerate(first.cells)
        if len(others) > 1 and all(columns.is_number(line.cell(position)) for line in others)
    ]
    return not _has_values(first) and not all(map(columns.is_missing, above_numbers))
