"""Stores what a run knows of its cases without unpickling them: plain columns, groups and the folds' names.

These can name patients, so only the owner can read them, as with the data itself.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from foldrunner.core.store import files
from foldrunner.core.store.attempts import DAMAGE
from foldrunner.core.store.folder import RunFolder
from foldrunner.errors import FolderError


@dataclass(frozen=True)
class CaseTable:
    columns: dict[str, list[Any]] = field(default_factory=dict)  # None, booleans, numbers and text
    groups: list[int] | None = None  # a number per case
    left_out: list[str] = field(default_factory=list)  # columns that are too large, or not of plain values
    fold_names: dict[str, Any] = field(default_factory=dict)  # by the name of the split
    group_column: str | None = None  # the column that holds the groups
    index: list[int | str] | None = None  # of pandas data
    is_file: bool = False  # whether the data was read from a data list
    why_absent: str | None = None  # a sentence, if the table could not be had


def _table_file(folder: RunFolder) -> Path:
    return folder.path / "payloads" / "cases.json"


def _fold_names_file(folder: RunFolder) -> Path:
    return folder.path / "payloads" / "fold-names.json"


def write_case_table(folder: RunFolder, table: CaseTable) -> None:
    """Writes the table. The folds' names get a file of their own too, as every table of trials reads them."""
    _table_file(folder).parent.mkdir(exist_ok=True)
    for path, content in ((_table_file(folder), vars(table)), (_fold_names_file(folder), table.fold_names)):
        files.publish(path, json.dumps(content, separators=(",", ":")).encode(), private=True)


def read_case_table(folder: RunFolder) -> CaseTable:
    """Reads the table, or returns an empty one that says why it is absent."""
    path = _table_file(folder)
    try:
        stored = files.read_json(path)
        parts = {key: stored[key] for key in ("groups", "left_out", "fold_names")}
        parts |= {key: stored.get(key) for key in ("group_column", "index")}  # which earlier releases lack
        return CaseTable(dict(stored["columns"]), **parts, is_file=bool(stored.get("is_file")))
    except FileNotFoundError:
        return CaseTable(
            why_absent="This run was stored without its data's columns and groups. "
            "The same call again adds them, and trains nothing anew."
        )
    except PermissionError:
        return CaseTable(why_absent=f"Only the run's owner can read its data's columns and groups, in {path}.")
    except OSError as error:
        raise FolderError(f"Cannot read {path}: {error.strerror}.") from None
    except DAMAGE:
        return CaseTable(why_absent=f"{path} is damaged. The same call again writes it anew.")


def read_fold_names(folder: RunFolder) -> dict[str, Any]:
    return files.read_json_if_sound(_fold_names_file(folder))
