"""Reading a data list: a table or a JSON file with one entry per case."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from foldrunner.data.datalists import auto3dseg, decathlon, delimited, json_text, nnunet, reading
from foldrunner.data.datalists.model import DataList
from foldrunner.errors import DataError

__all__ = ["DataList", "read_datalist"]


def read_datalist(location: str | bytes | os.PathLike[str]) -> DataList:
    """The content decides the format, because exports often carry the wrong extension."""
    path = Path(os.path.expanduser(os.fsdecode(location)))
    content = reading.read_bytes(path)
    if content.startswith(b"PK\x03\x04"):
        from foldrunner.data.datalists.workbook import read_workbook

        return read_workbook(path, content)
    text = reading.decode(path, content)
    suffix = path.suffix.lower()
    if suffix == ".json" or json_text.looks_like_json(text):
        return _from_document(path, json_text.parse_json(path, text))
    if suffix in (".yaml", ".yml"):
        task = auto3dseg.parse_task(path, text)
        if auto3dseg.is_task(task):
            return _from_document(path, task)
    if suffix in (".yaml", ".yml", ".xml", ".html", ".py", ".xls", ".xlsx"):
        raise DataError(f"{path} is not a CSV, TSV, xlsx or JSON file. Save the list as one of these.")
    return delimited.read_delimited(path, text)


def _from_document(path: Path, document: Any) -> DataList:
    if decathlon.lists_cases(document):
        return decathlon.read_document(path, document)
    if nnunet.is_dataset(document):
        return nnunet.read_dataset(path, document)
    if auto3dseg.is_task(document):
        named = auto3dseg.named_path(path, document, "datalist")
        root = auto3dseg.named_path(path, document, "dataroot")
        listed = json_text.parse_json(named, reading.decode(named, reading.read_bytes(named)))
        return replace(decathlon.read_document(named, listed), data_root=root)
    return decathlon.read_document(path, document)  # which says what is missing
