"""Reading a data list: a table or a JSON file with one entry per case."""

from __future__ import annotations

import os
from pathlib import Path

from foldrunner.errors import DataError
from foldrunner.plan.datalists import decathlon, delimited, files, tables
from foldrunner.plan.datalists.model import DataList

__all__ = ["DataList", "read_datalist"]


def read_datalist(location: str | bytes | os.PathLike[str]) -> DataList:
    """The content decides the format, because exports often carry the wrong extension."""
    path = Path(os.path.expanduser(os.fsdecode(location)))
    content = files.read_bytes(path)
    if content.startswith(b"PK\x03\x04"):
        from foldrunner.plan.datalists.workbook import read_workbook

        return read_workbook(path, content)
    text = files.decode(path, content)
    if path.suffix.lower() == ".json" or files.looks_like_json(text):
        return decathlon.read_document(path, files.parse_json(path, text))
    if path.suffix.lower() in (".yaml", ".yml", ".xml", ".html", ".py", ".xls", ".xlsx"):
        raise DataError(f"{path} is not a CSV, TSV, xlsx or JSON file. Save the list as one of these.")
    return tables.read_table(path, *delimited.read_lines(path, text))
