"""Reading nnU-Net's `splits_final.json`, and finding the cases that it names.

The file names cases by id and does not say where ids come from, so each way to name the cases is tried in turn.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from foldrunner.data.cases import Cases
from foldrunner.data.datalists import reading
from foldrunner.data.folds import Given
from foldrunner.data.identity import possible_ids
from foldrunner.data.names import quoted
from foldrunner.errors import DataError, listing, suggest

_FORM = 'A splits file is JSON of the form [{"train": ["case_1", ...], "val": ["case_2", ...]}, ...].'


def read_splits_file(location: str | os.PathLike[str], cases: Cases) -> Given:
    path = Path(os.path.expanduser(location))
    text = reading.decode(path, reading.read_bytes(path))
    document = reading.parse_json(path, text) if reading.is_json(path, text) else None
    if not isinstance(document, list) or not document:
        raise DataError(f"{path} holds no list of splits. {_FORM} A list of cases with their folds goes in data.")
    splits = []
    for number, entry in enumerate(document):
        splits.append((_ids(path, number, entry, "train"), _ids(path, number, entry, "val")))
    names = [name for train, val in splits for name in train + val]
    positions = _positions(path, set(names), cases)

    def indices(side: list[str]) -> list[int]:
        return [index for name in side for index in positions[name]]

    # A generator, so that the caller can refuse too many indices before they are made.
    pairs = ((indices(train), indices(val)) for train, val in splits)
    return Given(os.fspath(location), pairs, listed=sum(len(positions[name]) for name in names))


def _ids(path: Path, number: int, entry: Any, side: str) -> list[str]:
    if not isinstance(entry, dict):
        raise DataError(f"{path}, split {number} is {quoted(entry)}. {_FORM}")
    if side not in entry:
        raise DataError(f"{path}, split {number} has no key {side!r}. {suggest(side, entry)} {_FORM}")
    ids = entry[side]
    if not isinstance(ids, list) or not all(type(name) in (str, int) for name in ids):
        raise DataError(f"{path}, split {number} has {quoted(ids)} under {side!r}. {_FORM}")
    return [str(name).strip() for name in ids]


def _positions(path: Path, wanted: set[str], cases: Cases) -> dict[str, list[int]]:
    """The cases of each id. Only a column of ids may give one id to several, as with a patient's scans."""
    nearest: set[str] = set()
    for ids, is_id_column in possible_ids(cases):
        known = set(ids)
        if len(known) < len(ids) and not is_id_column:
            continue
        if wanted <= known:
            positions: dict[str, list[int]] = {}
            for index, name in enumerate(ids):
                positions.setdefault(name, []).append(index)
            return positions
        if not nearest or len(wanted & known) > len(wanted & nearest):
            nearest = known
    have = f"The data has ids like {listing(map(quoted, sorted(nearest)[:2]))}" if nearest else "The data has no ids"
    raise DataError(
        f"{path} names cases that are not in the data: {listing(map(quoted, sorted(wanted - nearest)), 5)}. {have}. "
        "Use the list that the splits were made for, or add a column 'id' with these ids."
    )
