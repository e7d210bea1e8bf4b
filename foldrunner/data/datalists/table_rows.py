"""From lines of cells to cases: names the columns, and refuses rows that are not cases.

A row of units or totals would otherwise be trained on like any other.
"""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from foldrunner.core.options.matching import simplified
from foldrunner.data.datalists import columns, reading
from foldrunner.data.datalists.header import MONAI_KEYS, SAMPLE_ROWS, check_header, find_header, has_values
from foldrunner.data.datalists.model import DataList, Line
from foldrunner.data.names import quoted
from foldrunner.errors import DataError

_TOTALS = ("total", "totals", "grandtotal", "sum", "mean", "average")


def read_table(path: Path, lines: list[Line], separator: str | None) -> DataList:
    """`separator` is `None` for a sheet, whose rows end at their last value."""
    if len(lines) < 2:
        raise DataError(f"{path} has no cases. It needs a row of column names, and a row per case below it.")
    at = find_header(lines)
    header, body = lines[at], lines[at + 1 :]
    if not body:
        raise DataError(f"{path} has no cases below the column names in row {header.number}. Add a row per case.")
    reading.refuse_many(path, len(body))
    warnings = check_header(path, header, body)
    names = _column_names(path, header, body)
    _refuse_other_rows(path, header, body, ragged=separator is None)

    numbers = [line.number for line in body]
    values = {}
    if any(line.filled >= max(2, header.filled - 1) for line in lines[:at]):  # wide enough to be part of the table
        warnings.append(
            f"{path}: the column names are taken from row {header.number}, {header.shown()}, and the rows above it "
            "are left out. Remove those rows, or name every column in the first."
        )
    for position, name in names.items():
        column, doubt = columns.read_column(name, [line.cell(position) for line in body], separator)
        values[position] = column
        if doubt:
            warnings.append(f"{path}, row {numbers[doubt.case]}: column {quoted(name)} stays text, as {doubt.reason}")
    if separator:  # a sheet stores numbers, not their spelling
        warnings += _two_way_numbers(path, body, names, values, separator)
    rows = [dict(zip(names.values(), row, strict=True)) for row in zip(*values.values(), strict=True)]
    return DataList(path, "csv", rows, lambda index: f"row {numbers[index]}", warnings=warnings)


def _two_way_numbers(
    path: Path, body: list[Line], names: dict[int, str], values: dict[int, list[Any]], separator: str
) -> Iterator[str]:
    """`1.234` is read as a fraction, but among decimal commas it is likelier a thousand. So is `1,234` among points."""
    marks: set[str] = set()
    doubtful = {}
    for position in names:
        cells = [line.cell(position) for line in body]
        marks |= columns.decimal_marks(cells)
        case = columns.maybe_thousands(cells)
        if case is not None and not isinstance(values[position][case], str):
            doubtful[position] = case
    if not marks and separator == ";":  # semicolons go with decimal commas
        marks = {","}
    for position, case in doubtful.items():
        text = body[case].cell(position)
        if any(mark not in text for mark in marks):
            yield (
                f"{path}, row {body[case].number}: {quoted(text)} in column {quoted(names[position])} is read as "
                f"{values[position][case]}, but in this file its mark may separate thousands. Write numbers without "
                "thousands separators, and with one decimal mark throughout."
            )


def _column_names(path: Path, header: Line, body: list[Line]) -> dict[int, str]:
    names = {}
    for position in range(max(len(header.cells), *(len(line.cells) for line in body))):
        name = unicodedata.normalize("NFC", " ".join(header.cell(position).split()))
        if name:
            names[position] = name.lower() if name.lower() in MONAI_KEYS else name
        elif stray := next((line for line in body if line.cell(position)), None):
            if position > 0:
                raise DataError(
                    f"{path}, row {stray.number} has {quoted(stray.cells[position])} in column {position + 1}, which "
                    f"has no name in row {header.number}. Name the column, or quote a value that holds the separator."
                )
            names[position] = "index"  # pandas and R save theirs without a name
    name, count = Counter(names.values()).most_common(1)[0]
    if count > 1:
        raise DataError(f"{path}, row {header.number} has {count} columns called {quoted(name)}. Rename or remove one.")
    return names


def _refuse_other_rows(path: Path, header: Line, body: list[Line], ragged: bool) -> None:
    def refuse(line: Line, what: str, remedy: str = "Remove it") -> None:
        raise DataError(f"{path}, row {line.number} {what}: {line.shown()}. {remedy}.")

    if _is_units(body[0], body[1:SAMPLE_ROWS]):
        refuse(body[0], "looks like units or a second header, not like a case")
    labels = [simplified(next(filter(None, line.cells))) for line in body[-SAMPLE_ROWS:]]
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
    if len(others) < 2:  # too few to tell what a column holds
        return False
    above_numbers = []
    for position, cell in enumerate(first.cells):
        if all(columns.is_number(line.cell(position)) for line in others):
            above_numbers.append(cell)
    return not has_values(first) and not all(map(columns.is_missing, above_numbers))
