"""From CSV or TSV text to lines of cells."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from pathlib import Path

from foldrunner.errors import DataError
from foldrunner.plan.datalists import files
from foldrunner.plan.datalists.tables import MOST_TITLE_ROWS, Line

_SEPARATORS = "\t;,|"  # a tie goes to the earlier: a comma is likelier than a tab to be part of a value
_SAMPLE_LINES = 200
_FILLED_LINE = re.compile(r"[^\s,;|].*")


def read_lines(path: Path, text: str) -> tuple[list[Line], str]:
    """The lines that are not empty, and the separator."""
    if text.count("\n") > files.MAX_CASES:  # counting is far quicker than parsing
        filled = itertools.islice(_FILLED_LINE.finditer(text), files.MAX_CASES + MOST_TITLE_ROWS + 1)
        files.refuse_many(path, sum(1 for _ in filled) - MOST_TITLE_ROWS)
    if declared := re.match(r'"?sep=(.)"?[,;\t]*(?=\n)', text, re.IGNORECASE):
        separator, text = declared[1], text[declared.end() :]
    else:
        sample = [line[0] for line in itertools.islice(re.finditer(r".+", text), _SAMPLE_LINES)]
        separator = max(_SEPARATORS, key=lambda candidate: _agreement(sample, candidate))

    lines, number = [], 1
    try:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
        for cells in reader:
            if any(trimmed := [cell.strip() for cell in cells]):
                lines.append(Line(number, trimmed))
            number = reader.line_num + 1
    except (csv.Error, ValueError) as error:
        raise DataError(
            f"{path}, row {number} cannot be read ({error}). Look for a quotation mark without its partner."
        ) from None
    return lines, separator


def _agreement(sample: list[str], separator: str) -> int:
    """How many lines this separator cuts into the same number of cells. `csv.Sniffer` is misled by a title."""
    try:
        widths = Counter(len(cells) for cells in csv.reader(sample, delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return 0
    agreeing = max((count for width, count in widths.items() if width > 1), default=0)
    # With one column, no separator should cut anything but a title.
    return agreeing if agreeing or separator == "," else -1
