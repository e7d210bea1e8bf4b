"""Writes a data list's splits for a spreadsheet, Auto3DSeg or nnU-Net, so that other tools can use the same folds."""

from __future__ import annotations

import contextlib
import csv
import io
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

from foldrunner.core.options.checks import choice
from foldrunner.core.options.safe_text import without_formula
from foldrunner.core.store.output import write_text
from foldrunner.data.cases import Cases
from foldrunner.data.datalists.model import Row
from foldrunner.data.held_out import marked_as_test
from foldrunner.data.names import is_fold_name
from foldrunner.data.split_file import case_ids
from foldrunner.data.splits import Division
from foldrunner.errors import ArgumentError, DataError


def choose_format(path: Path, given: str | None) -> str:
    if given is not None:
        return choice(given.lower().replace("-", ""), "--format", tuple(_WRITERS))
    if path.suffix.lower() == ".csv":
        return "csv"
    if path.suffix.lower() == ".json":
        return "nnunet" if path.stem.lower() == "splits_final" else "auto3dseg"
    raise ArgumentError(f"The name {path.name!r} does not tell the format. Add --format csv, auto3dseg or nnunet.")


def export_splits(cases: Cases, division: Division, path: Path, file_format: str) -> None:
    """Writes the splits, but never over other content. The file is no more open to other users than the list."""
    text = _WRITERS[file_format](cases, division)
    with contextlib.suppress(OSError):
        if path.is_file() and path.read_bytes() not in (b"", text.encode(errors="backslashreplace")):
            raise ArgumentError(
                f"{path} exists with other content, which would be lost. Move it, or name another file."
            )
    written = write_text(path, text)
    if cases.datalist:
        with contextlib.suppress(OSError):  # some file systems have no modes
            written.chmod(written.stat().st_mode & (cases.datalist.path.stat().st_mode | 0o700) & 0o777)


def _fold_of_each(cases: Cases, division: Division) -> list[int | str] | None:
    """Returns each case's fold, or `test`. Returns `None` unless each is validated once and trained on otherwise."""
    marked = marked_as_test(cases, division.column)
    others = np.setdiff1d(np.arange(cases.count), marked)
    folds = np.full(cases.count, -1)
    for number, (train, val) in enumerate(division.sides):
        if (folds[val] >= 0).any() or not np.array_equal(np.sort(np.r_[train, val]), others):
            return None
        folds[val] = number
    return None if (folds[others] < 0).any() else [fold if fold >= 0 else "test" for fold in folds.tolist()]


def _without_folds(cases: Cases) -> list[Row]:
    old = {name for name in cases.columns if is_fold_name(name)}
    return [{key: value for key, value in row.items() if key not in old} for row in cases.rows]


def _as_csv(cases: Cases, division: Division) -> str:
    names = [name for name in cases.columns if not is_fold_name(name)]
    cells = [[without_formula(row.get(name)) for name in names] for row in cases.rows]
    text = io.StringIO()
    writer = csv.writer(text)
    folds = _fold_of_each(cases, division)
    if folds:
        writer.writerow([*map(without_formula, names), "fold"])
        writer.writerows([*row, fold] for row, fold in zip(cells, folds, strict=True))
        return text.getvalue()
    added = ("repeat", "fold", "side")
    writer.writerow([*added, *(without_formula(f"case_{name}" if name in added else name) for name in names)])
    for split, sides in zip(division.splits, division.sides, strict=True):
        for side, indices in zip(("train", "val"), sides, strict=True):
            writer.writerows([split.repeat, split.fold, side, *cells[index]] for index in indices)
    return text.getvalue()


def _as_auto3dseg(cases: Cases, division: Division) -> str:
    if "image" not in cases.columns:
        raise DataError("Auto3DSeg needs each case's file under 'image'. Give that column this name.")
    rows, tests = _without_folds(cases), cases.datalist.test_rows if cases.datalist else []
    folds = _fold_of_each(cases, division)
    if folds:
        listed = list(zip(rows, folds, strict=True))
        document = {"training": [row | {"fold": fold} for row, fold in listed if fold != "test"]}
        tests = [row for row, fold in listed if fold == "test"] + tests
    elif len(division.sides) == 1:
        train, val = division.sides[0]
        document = {"training": [rows[index] for index in train], "validation": [rows[index] for index in val]}
    else:
        raise DataError(
            "Auto3DSeg gives each case one fold, which cannot express repeats or these splits. Export csv or nnunet."
        )
    if tests:
        document["testing"] = tests
    return json.dumps(document, indent=2) + "\n"


def _as_nnunet(cases: Cases, division: Division) -> str:
    ids = case_ids(cases)
    splits = [{"train": [ids[at] for at in train], "val": [ids[at] for at in val]} for train, val in division.sides]
    return json.dumps(splits, indent=2) + "\n"


_WRITERS: dict[str, Callable[[Cases, Division], str]] = {
    "csv": _as_csv,
    "auto3dseg": _as_auto3dseg,
    "nnunet": _as_nnunet,
}
