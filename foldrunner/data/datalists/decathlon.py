"""From JSON to cases: Decathlon and Auto3DSeg lists, lists per fold, and a bare list of cases.

A misspelt key would leave cases out in silence, so one that is close to a known key is refused.
"""

from __future__ import annotations

import difflib
import json
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from foldrunner.core.options.matching import simplified
from foldrunner.core.options.spelling import spell
from foldrunner.data.datalists import reading
from foldrunner.data.datalists.columns import composed
from foldrunner.data.datalists.model import DataList, Row
from foldrunner.data.names import SIDES, is_fold_name, quoted
from foldrunner.errors import DataError, suggest

_PER_FOLD = re.compile(r"([a-z]+)fold([0-9]{1,6})")
_CASE_KEYS = ("image", "label", "fold")


def lists_cases(document: Any) -> bool:
    return isinstance(document, dict) and any(
        isinstance(value, list) and simplified(key).startswith("train") for key, value in document.items()
    )


def read_document(path: Path, document: Any) -> DataList:
    if isinstance(document, list):
        if document and isinstance(document[0], dict) and document[0].keys() == {"train", "val"}:
            raise DataError(f"{path} holds splits, not cases. Pass it as {spell('cv')}, and the list of cases as data.")
        return _joined(path, {"": _rows(path, "", document)})
    if not isinstance(document, dict):
        raise DataError(f"{path} holds {quoted(document)}. It needs a list of cases under 'training'.")

    keys = _list_keys(path, document)
    test_rows = []
    for (side, _), key in keys.items():
        if side == "test":
            test_rows += _rows(path, key, document[key])
    if any(fold is not None and side != "test" for side, fold in keys):
        return replace(_from_lists_per_fold(path, document, keys), test_rows=test_rows)
    if ("train", None) not in keys:
        raise DataError(
            f"{path} has no list of cases under 'training'. {suggest('training', map(_escaped, document))} "
            "Put the cases there."
        )
    train_key, val_key = keys["train", None], keys.get(("val", None), "")
    train = _rows(path, train_key, document[train_key])
    val = _rows(path, val_key, document[val_key]) if val_key else []
    listed = _joined(path, {train_key: train})
    if val and any(is_fold_name(key) for row in train for key in row):
        # AutoRunner copies a validation list into `training`, as fold 0.
        copied = {str(row.get("image", row)) for row in train}
        apart = [row for row in val if str(row.get("image", row)) not in copied]
        note = f"{path} has folds, so its list {quoted(val_key)} is in no split. To use that list, remove the folds."
        if not apart:
            note = (
                f"{path} has folds, and each is run. To validate on its list {quoted(val_key)} alone, remove the "
                f"folds, and take that list's cases out of {quoted(train_key)}."
            )
        return replace(listed, test_rows=test_rows + apart, unused_validation_rows=len(apart), warnings=[note])
    if val:
        split = list(range(len(train))), list(range(len(train), len(train) + len(val)))
        listed = replace(_joined(path, {train_key: train, val_key: val}), splits=[split])
    return replace(listed, test_rows=test_rows)


def _escaped(key: str) -> str:
    return quoted(key)[1:-1]


def _list_keys(path: Path, document: dict[str, Any]) -> dict[tuple[str, int | None], str]:
    """The document's keys by side and fold."""
    keys: dict[tuple[str, int | None], str] = {}
    for key, value in document.items():
        per_fold = _PER_FOLD.fullmatch(simplified(key))
        word, fold = (per_fold[1], int(per_fold[2])) if per_fold else (simplified(key), None)
        if word in SIDES:
            other = keys.setdefault((SIDES[word], fold), key)
            if other != key:
                raise DataError(f"{path} has both {quoted(other)} and {quoted(key)}. Keep one of them.")
        elif isinstance(value, list):
            near = difflib.get_close_matches(word, SIDES, n=1, cutoff=0.8)
            if near and not word.startswith(("num", near[0])):  # as in numTraining or testing2
                meant = near[0] + ("" if fold is None else f"_fold{fold}")
                raise DataError(f"{path} has a list {quoted(key)}, which would be left out. Did you mean {meant!r}?")
    return keys


def _rows(path: Path, key: str, entries: Any) -> list[Row]:
    if entries is None:
        return []
    if not isinstance(entries, list):
        raise DataError(f"{path}: {quoted(key)} must be a list of cases, not {quoted(entries)}.")
    rows = []
    for position, entry in enumerate(entries):
        if isinstance(entry, str) or (isinstance(entry, list) and entry and all(isinstance(p, str) for p in entry)):
            entry = {"image": entry}
        if not isinstance(entry, dict) or not entry:
            raise DataError(
                f"{path}, {_place(key, position)} is {quoted(entry)}. Write a case as in "
                '{"image": "a.nii.gz", "label": "b.nii.gz"}.'
            )
        rows.append({name: composed(value) if isinstance(value, str) else value for name, value in entry.items()})
    _refuse_misspelt_keys(path, key, rows)
    return rows


def _place(key: str, position: int) -> str:
    return f"{_escaped(key)}[{position}]"


def _refuse_misspelt_keys(path: Path, key: str, rows: list[Row]) -> None:
    counts = Counter(name for row in rows for name in row)
    for wanted in _CASE_KEYS:
        if not 0 < counts[wanted] < len(rows):
            continue
        # A key that a case has beside the wanted one is no misspelling of it.
        beside = {name for row in rows if wanted in row for name in row}
        near = {name for name in counts.keys() - beside if suggest(name, [wanted]).startswith("Did")}
        for position, row in enumerate(rows):
            for name in row:
                if name in near:
                    raise DataError(
                        f"{path}, {_place(key, position)} has the key {quoted(name)}. Did you mean {wanted!r}?"
                    )


def _joined(path: Path, lists: dict[str, list[Row]]) -> DataList:
    for key, rows in lists.items():
        if not rows:
            under = f" under {quoted(key)}" if key else ""
            raise DataError(f"{path} has no cases{under}. Export the list again.")
    places = [(key, position) for key, rows in lists.items() for position in range(len(rows))]
    reading.refuse_many(path, len(places))
    return DataList(path, "json", [row for rows in lists.values() for row in rows], lambda at: _place(*places[at]))


def _from_lists_per_fold(path: Path, document: dict[str, Any], keys: dict[tuple[str, int | None], str]) -> DataList:
    """Each case is listed once per fold, and becomes one case. The cases under `training`, if any, come first."""
    positions: dict[str, int] = {}
    rows: list[Row] = []
    places: list[str] = []

    def indices(key: str) -> list[int]:
        found = []
        for position, row in enumerate(_rows(path, key, document[key])):
            content = json.dumps(row, sort_keys=True)
            if content not in positions:
                positions[content] = len(rows)
                rows.append(row)
                places.append(_place(key, position))
            found.append(positions[content])
        return found

    def side_of(fold: int, side: str, usual: str) -> list[int]:
        found = indices(keys[side, fold]) if (side, fold) in keys else []
        if not found:
            raise DataError(f"{path} has no cases under '{usual}_fold{fold}', so that fold is empty. Add them.")
        return found

    if ("train", None) in keys:
        indices(keys["train", None])
    folds = [fold for side, fold in keys if fold is not None and side != "test"]
    splits = [
        (side_of(fold, "train", "train"), side_of(fold, "val", "validation"))
        for fold in range(min(*folds, 1), max(folds) + 1)
    ]
    reading.refuse_many(path, len(rows))
    return DataList(path, "json", rows, places.__getitem__, splits)
