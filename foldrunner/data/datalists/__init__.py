"""Reads a data list: a table or a JSON file with one entry per case."""

from __future__ import annotations

import os
from pathlib import Path

from foldrunner.data.datalists import documents, reading, tables
from foldrunner.data.datalists.model import DataList
from foldrunner.errors import DataError

__all__ = ["DataList", "read_datalist"]


def read_datalist(location: str | bytes | os.PathLike[str]) -> DataList:
    """Reads a list of cases. The content decides the format, because exports often carry the wrong extension."""
    path = Path(os.path.expanduser(os.fsdecode(location)))
    content = reading.read_bytes(path)
    if content.startswith(b"PK\x03\x04"):
        return tables.read_workbook(path, content)
    text = reading.decode(path, content)
    if reading.is_json(path, text):
        return documents.read_document(path, reading.parse_json(path, text))
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml") and (task := documents.parse_yaml_task(path, text)):
        return documents.read_document(path, task)
    if suffix in (".yaml", ".yml", ".xml", ".html", ".py", ".xls", ".xlsx"):
        raise DataError(f"{path} is not a CSV, TSV, xlsx or JSON file. Save the list as one of these.")
    return tables.read_csv(path, text)
