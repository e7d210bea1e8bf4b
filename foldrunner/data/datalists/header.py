"""Finds a table's row of column names, and notices a table without one, which would lose its first case."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foldrunner.core.options.matching import simplified
from foldrunner.data.datalists import columns
from foldrunner.data.names import is_file_name, is_fold_name, is_id_name, quoted
from foldrunner.errors import DataError

MOST_TITLE_ROWS = 50
SAMPLE_ROWS = 200
MONAI_KEYS = ("image", "label")


class Line(NamedTuple):
    """Holds a row of a table, with the number under which the user finds it."""

    number: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")

    def cell(self, position: int) -> str:
        return self.cells[position] if position < len(self.cells) else ""

    def shown(self) -> str:
        return quoted(", ".join(filter(None, self.cells)))


def has_known_header(lines: list[Line]) -> bool:
    return _has_known_name(lines[find_header(lines)])


def _has_known_name(line: Line) -> bool:
    return any(
        simplified(cell) in MONAI_KEYS or is_fold_name(cell) or is_id_name(cell)
        for cell in line.cells
        if not re.search(r"\d|:$", cell)
    )


def has_values(line: Line) -> bool:
    return any(is_file_name(cell) or re.search(r"\d", cell) for cell in line.cells)


def find_header(lines: list[Line]) -> int:
    """Returns the position of the column names: the fullest row without values. A title is narrower."""
    sample = lines[:SAMPLE_ROWS]
    # The median of the sample's second half, where no title is.
    width = sorted(line.filled for line in sample[len(sample) // 2 :])[len(sample) // 4]
    wide = [at for at, line in enumerate(lines[:MOST_TITLE_ROWS]) if line.filled > width / 2 or _is_indexed(line)]
    if not wide:
        return 0
    best = wide[0]
    for at in wide[1:]:
        line, rival = lines[at], lines[best]
        if any(is_file_name(cell) or columns.is_number(cell) for cell in line.cells):
            continue
        rival_width = rival.filled + 1 if _is_indexed(rival) else rival.filled
        is_fuller = line.filled > rival_width
        starts_block = line.number > lines[at - 1].number + 1 and not has_values(line)
        known, rival_known = _has_known_name(line), _has_known_name(rival)
        if (is_fuller and (known or not rival_known)) or (starts_block and known and not rival_known):
            best = at
    return best


def _is_indexed(line: Line) -> bool:
    """Tells whether only the first name is empty, as pandas and R leave that of their index."""
    return len(line.cells) > 1 and not line.cells[0] and all(line.cells[1:])


def check_header(path: Path, header: Line, body: list[Line]) -> None:
    """Refuses a header that is a case."""
    if header.cells == ["", *map(str, range(len(header.cells) - 1))]:  # what pandas calls unnamed columns
        return
    sample = [line for line in body[:SAMPLE_ROWS] if line.cells != header.cells]  # a repeated header is another fault
    if _resembles_first_case(header, body[0]) or _fits_among_cases(header, sample):
        raise DataError(
            f"{path}, row {header.number} looks like a case, not like column names: {header.shown()}. "
            "Put a row above the cases with a name for every column, unlike the values below it."
        )


def _resembles_first_case(header: Line, first: Line) -> bool:
    """Tells whether a name is a file like the value below it, or differs from that value only in its digits."""

    def is_alike(name: str, value: str) -> bool:
        shape = re.sub(r"\d", "0", name)
        return "0" in shape and shape == re.sub(r"\d", "0", value)

    pairs = list(zip(header.cells, first.cells, strict=False))
    has_file = any(is_file_name(name) and Path(name).suffix == Path(value).suffix for name, value in pairs)
    return has_file or (not _has_known_name(header) and any(is_alike(*pair) for pair in pairs))


def _fits_among_cases(header: Line, sample: list[Line]) -> bool:
    """Tells whether a cell is like the values below it.

    A known name, or a word above numbers or files, overrules that.
    """
    if _is_indexed(header):
        return False
    are_numbers_names = _is_scale([cell for cell in header.cells if columns.is_number(cell)])
    fits = False
    for position, name in enumerate(header.cells):
        below = {line.cell(position) for line in sample}
        kinds = {kind_of(cell) for cell in below if not columns.is_missing(cell)}
        kind = kind_of(name)
        if columns.is_missing(name) or not kinds:
            continue
        is_known = _has_known_name(Line(header.number, [name])) and name not in below
        if is_known or (kind == "words" and kind not in kinds):
            return False
        if kind == "number":
            fits |= kinds == {kind} and not are_numbers_names
        elif kind == "file":
            fits |= kind in kinds
        else:
            fits |= name in below or (kind == "code" and _shape(name) in map(_shape, below))
    return fits


def _is_scale(numbers: list[str]) -> bool:
    """Tells whether numbers can be names of columns, as years, wavelengths, or the 0, 1, 2 of pandas are."""
    if not all(re.fullmatch(r"[0-9]+(\.[0-9]+)?", text) for text in numbers):
        return False
    steps = np.diff([float(text) for text in numbers])
    if len(steps) < 2:
        return len(steps) == 1 and bool(steps[0] == 1)
    if len(steps) < 5:  # so few values of a case may be in order by chance
        return bool(steps[0] > 0 and np.allclose(steps, steps[0]))
    return bool((steps > 0).all() or (steps < 0).all())


def kind_of(cell: str) -> str:
    """Classifies a cell, coarsely enough that the cells of one column are mostly of one kind."""
    if columns.is_number(cell):
        return "number"
    if is_file_name(cell) or any(map(is_file_name, cell.split())):
        return "file"
    return "code" if re.search(r"\d", cell) else "words"


def _shape(cell: str) -> str:
    return re.sub(r"-?\d+(\.\d+)?", "0", cell)
