"""Reads nnU-Net's `splits_final.json`, and gives the cases the ids by which such a file names them.

The file does not say where its ids come from, so each way to name the cases is tried in turn. A run's folder may stand
in for the file.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from foldrunner.core.store.case_table import read_case_table
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import DataInfo, split_digests
from foldrunner.data.cases import Cases, is_missing
from foldrunner.data.datalists import reading
from foldrunner.data.folds import Given
from foldrunner.data.names import NNUNET_ID, is_file_name, is_id_name, quoted, stem
from foldrunner.data.plain_columns import plain_column
from foldrunner.errors import DataError, listing, suggest

_FORM = 'A splits file is JSON of the form [{"train": ["case_1", ...], "val": ["case_2", ...]}, ...].'
_FIRST_CHANNEL = "_0000"


def is_reordered(folder: RunFolder, stored: DataInfo, cases: Cases) -> bool:
    """Tells whether one of a run's cases, or its id in a column that repeats no value, is now in another's place."""
    columns = [(split_digests(stored.case_digests), split_digests(cases.digests()[1]))]
    for name, before in read_case_table(folder).columns.items():
        if len(set(before)) == len(before) and (column := cases.find_column(name)) is not None:
            columns.append((before, plain_column(cases.column(column)) or []))
    for before, now in columns:
        changed = [pair for pair in zip(before, now, strict=False) if pair[0] != pair[1]]
        if {one for one, _ in changed} & {other for _, other in changed}:
            return True
    return False


def _splits_of_run(path: Path, cases: Cases) -> Given:
    """Returns a run's splits for the same cases in the same order, whose values may have been corrected."""
    folder = RunFolder(path)
    manifest = folder.manifest()
    count = manifest.data.count if manifest.data else 0
    if manifest.data is None or count != cases.count:
        raise DataError(f"The splits of {path} are for {count:,} cases, but the data has {cases.count:,}.")
    if is_reordered(folder, manifest.data, cases):
        raise DataError(f"The splits of {path} go by position, but the cases are in another order. Restore it.")
    splits = [split for split in manifest.splits if split.stage in ("cv", "outer")]
    pairs = ((sides["train"], sides["val"]) for sides in map(folder.indices, splits))
    source = f"the run {folder.path.name!r} ({manifest.audit.get('source', 'its splits')})"
    return Given(source, pairs, repeats=splits[-1].repeat + 1)


def read_splits_file(location: str | os.PathLike[str], cases: Cases) -> Given:
    path = Path(os.path.expanduser(location))
    if path.is_dir():
        return _splits_of_run(path, cases)
    text = reading.decode(path, reading.read_bytes(path))
    document = reading.parse_json(path, text) if reading.is_json(path, text) else None
    if not isinstance(document, list) or not document:
        raise DataError(
            f"{path} holds no list of splits. {_FORM} A list of cases with their folds goes in data. "
            "For the splits of an earlier run, pass its folder."
        )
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
    """Returns the cases of each id. Only a column of ids may give one id to several, as with a patient's scans."""
    nearest: set[str] = set()
    for ids, is_id_column in _possible_ids(cases):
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


def case_ids(cases: Cases) -> list[str]:
    """Returns the likeliest ids that differ for every case."""
    for ids, _ in _possible_ids(cases):
        if len(set(ids)) == len(ids) and all(ids):
            return ids
    raise DataError(
        "nnU-Net's splits need an id for each case, but no file name or column is different for every case. "
        "Add a column 'id'."
    )


def _possible_ids(cases: Cases) -> Iterator[tuple[list[str], bool]]:
    """Yields each way to name the cases, likeliest first, and whether a column of ids gives it."""
    if not cases.columns:
        if cases.rows is not None and all(isinstance(row, (str, os.PathLike)) for row in cases.rows):
            for ids in _spellings([os.fspath(row) for row in cases.rows]):
                yield ids, False
        return
    first = [NNUNET_ID, cases.find_column("label"), cases.find_column("image")]

    def rank(name: Any) -> int:
        if name in first:
            return first.index(name)
        return len(first) if is_id_name(name) else len(first) + 1

    for name in sorted(cases.columns, key=rank):
        values = [value[0] if isinstance(value, list) and value else value for value in cases.column(name)]
        kinds = (str, os.PathLike, int) if is_id_name(name) else (str, os.PathLike)
        if all(isinstance(value, kinds) and not is_missing(value) for value in values):
            for ids in _spellings([str(value) for value in values]):
                yield ids, is_id_name(name)


def _spellings(texts: list[str]) -> Iterator[list[str]]:
    if all(is_file_name(text) or "/" in text for text in texts):
        stems = [stem(text) for text in texts]
        if all(name.endswith(_FIRST_CHANNEL) for name in stems):
            yield [name.removesuffix(_FIRST_CHANNEL) for name in stems]
        yield stems
        yield [os.path.basename(os.path.dirname(text)) for text in texts]  # as in case_7/imaging.nii.gz
    yield texts
