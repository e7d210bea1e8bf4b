"""From CSV or TSV text to lines of cells, and from those to a data list.

The `csv` module parses. This finds the separator, and notices stray quotation marks, which would cost cases in silence.
"""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from foldrunner.data.datalists import reading, table_rows
from foldrunner.data.datalists.header import MOST_TITLE_ROWS, kind_of
from foldrunner.data.datalists.model import DataList, Line
from foldrunner.errors import DataError

_SEPARATORS = "\t;,|"  # a tie goes to the earlier: a comma is likelier than a tab to be part of a value
_SAMPLE_LINES = 200
_FILLED_LINE = re.compile(r"[^\s,;|].*")


def read_delimited(path: Path, text: str) -> DataList:
    lines, separator, doubts = _read_lines(path, text)
    try:
        table = table_rows.read_table(path, lines, separator)
    except DataError as error:
        raise DataError(" ".join([*doubts, str(error)])) from None
    return replace(table, warnings=[*doubts, *table.warnings])


def _joins_rows(cells: list[str], separator: str) -> bool:
    """A value may hold line ends. But if its lines are built like rows, two stray quotation marks have joined them."""
    rows = [row.split(separator) for row in separator.join(cells).split("\n")]
    filled = [row for row in rows if any(row)]
    if len(filled) < 2:
        return False
    first, others = filled[0], filled[1:]
    if len(first) == 1 and kind_of(first[0]) == "words":
        return False
    alike = [row for row in others if len(row) == len(first) and kind_of(row[0].strip()) == kind_of(first[0])]
    return len(first) >= len(cells) and len(alike) * 2 >= len(others)


def _read_lines(path: Path, text: str) -> tuple[list[Line], str, list[str]]:
    """The lines that are not empty, the separator, and a warning if rows seem to be joined."""
    if text.count("\n") > reading.MAX_CASES:  # counting is far quicker than parsing
        filled = itertools.islice(_FILLED_LINE.finditer(text), reading.MAX_CASES + MOST_TITLE_ROWS + 1)
        reading.refuse_many(path, sum(1 for _ in filled) - MOST_TITLE_ROWS)
    declared = re.match(r'"?sep=(.)"?[,;\t]*(?=\n)', text, re.IGNORECASE)  # Excel's way to name the separator
    if declared:
        separator, text = declared[1], text[declared.end() :]
    else:
        sample = [line[0] for line in itertools.islice(re.finditer(r".+", text), _SAMPLE_LINES)]
        separator = max(_SEPARATORS, key=lambda candidate: _agreement(sample, candidate))

    lines, number = [], 1
    doubts: list[str] = []
    try:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
        for cells in reader:
            trimmed = [cell.strip() for cell in cells]
            if any(trimmed):
                lines.append(Line(number, trimmed))
            if reader.line_num > number and not doubts and _joins_rows(cells, separator):
                doubts.append(
                    f"{path}, row {number} has a quotation mark that is not closed until row {reader.line_num}, so "
                    "these rows are read as one. If each is a case, remove the stray marks."
                )
            number = reader.line_num + 1
    except (csv.Error, ValueError) as error:
        raise DataError(
            f"{path}, row {number} cannot be read ({error}). Look for a quotation mark without its partner."
        ) from None
    return lines, separator, doubts


def _agreement(sample: list[str], separator: str) -> int:
    """How many lines this separator cuts into the same number of cells. `csv.Sniffer` is misled by a title."""
    try:
        widths = Counter(len(cells) for cells in csv.reader(sample, delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return 0
    agreeing = max((count for width, count in widths.items() if width > 1), default=0)
    # With one column, no separator should cut anything but a title.
    return agreeing if agreeing or separator == "," else -1
