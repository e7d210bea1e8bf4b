"""From an xlsx workbook to a data list. Cells become text first, so that it reads like the same table as CSV."""

from __future__ import annotations

import datetime
import io
import itertools
import re
import warnings
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import openpyxl

from foldrunner.data.datalists import header, reading, table_rows
from foldrunner.data.datalists.model import DataList, Line
from foldrunner.data.names import quoted
from foldrunner.errors import DataError, listing

_SHEET_ROWS = 2**20  # all that the format allows


def read_workbook(path: Path, content: bytes) -> DataList:
    sheets = _sheets(path, content)
    if not sheets:
        raise DataError(f"{path} is empty. Export the list again.")
    # Sheets of notes are passed over: first those without a table, then those whose column names say nothing.
    tables = [name for name, lines in sheets.items() if sum(line.filled > 1 for line in lines) > 1]
    candidates = tables or list(sheets)
    with_known_names = [name for name in candidates if header.has_known_header(sheets[name])]
    likely = with_known_names or candidates
    table = table_rows.read_table(path, sheets[likely[0]], None)
    if len(likely) == 1:
        return table
    note = (
        f"{path} has tables on several sheets. The cases come from {quoted(likely[0])}, and none from "
        f"{listing(map(quoted, likely[1:]))}. If that is wrong, save the right sheet as a file of its own."
    )
    return replace(table, warnings=[*table.warnings, note])


def _sheets(path: Path, content: bytes) -> dict[str, list[Line]]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            reading.refuse_large(path, sum(member.file_size for member in archive.infolist()))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions, which hold no values
            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            sheets = {sheet.title: _lines(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    except DataError:
        raise
    except Exception as error:  # a damaged workbook can raise nearly anything
        raise DataError(
            f"{path} is not an xlsx workbook, or is damaged ({type(error).__name__}). Save it again as xlsx or CSV."
        ) from None
    return {name: lines for name, lines in sheets.items() if lines}


def _lines(sheet: Any) -> list[Line]:
    sheet.reset_dimensions()  # some programs state a size that would cut rows off
    lines = []
    for number, row in enumerate(itertools.islice(sheet.iter_rows(), _SHEET_ROWS), 1):
        cells = [_text(cell) for cell in row]
        if any(cells):
            lines.append(Line(number, cells))
    return lines


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if type(value) in (int, float) and re.fullmatch("00+", cell.number_format or "") and value % 1 == 0:
        return str(int(value)).zfill(len(cell.number_format))  # shown as 007, stored as 7
    return str(value).replace("\r\n", "\n").strip()
