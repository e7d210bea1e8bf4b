"""Relative paths start at the list's folder, as in MONAI's `load_decathlon_datalist`."""

from __future__ import annotations

import os
from typing import Any

from foldrunner.plan.datalists.model import DataList, Row
from foldrunner.plan.names import is_file_name, is_id_name


def resolved_rows(datalist: DataList) -> list[Row]:
    folder = os.path.abspath(datalist.path.parent)

    def resolve(key: str, value: Any) -> Any:
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            return [resolve(key, item) for item in value]
        # MONAI would also make a path of the class "tumour" or the patient "007", if a folder has that name.
        if not (isinstance(value, str) and value and (key == "image" or "/" in value or is_file_name(value))):
            return value
        if "://" in value:
            return value
        path = os.path.normpath(os.path.join(folder, value))
        if key == "image" or (key == "label" and is_file_name(value)):
            return path
        return path if os.path.exists(path) and (is_file_name(value) or not is_id_name(key)) else value

    return [{key: resolve(key, value) for key, value in row.items()} for row in datalist.rows]
