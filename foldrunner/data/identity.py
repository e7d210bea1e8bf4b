"""Telling cases apart: by the ids that nnU-Net gives them, and by their files.

Ids match cases with those of a splits file. Files show the audit that two entries are one case.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from foldrunner.data.cases import Cases, is_missing
from foldrunner.data.names import NNUNET_ID, is_file_name, is_fold_name, is_id_name, stem
from foldrunner.errors import DataError

_FIRST_CHANNEL = "_0000"


def possible_ids(cases: Cases) -> Iterator[tuple[list[str], bool]]:
    """Each way to name the cases, likeliest first, and whether a column of ids gives it."""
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


def case_ids(cases: Cases) -> list[str]:
    for ids, _ in possible_ids(cases):
        if len(set(ids)) == len(ids) and all(ids):
            return ids
    raise DataError(
        "nnU-Net's splits need an id for each case, but no file name or column is different for every case. "
        "Add a column 'id'."
    )


def fingerprint(case: Any) -> str | None:
    """Equal for two entries of one case. `None` without a file, as equal measurements may be two cases."""
    if not isinstance(case, Mapping):
        return _files(case) if is_file_name(case) else None
    image = _files(case.get("image"))
    if image is not None:
        return image
    if not any(map(is_file_name, case.values())):
        return None
    if not all(isinstance(value, (str, os.PathLike, int, float, type(None))) for value in case.values()):
        return None
    return ", ".join(str(case[key]) for key in sorted(case, key=str) if not is_fold_name(key))


def _files(value: Any) -> str | None:
    paths: Sequence[Any] = value if isinstance(value, (list, tuple)) else [value]
    if paths and all(isinstance(path, (str, os.PathLike)) and path for path in paths):
        return " + ".join(os.path.normpath(path) for path in paths)
    return None


def fingerprints(cases: Cases) -> list[str | None]:
    # A large table of measurements is spared the walk through its rows.
    is_frame = hasattr(cases.data, "itertuples") and len(set(cases.columns)) == len(cases.columns) > 0
    has_no_files = is_frame and fingerprint(cases.data.head(1).to_dict("records")[0]) is None
    if has_no_files or cases.rows is None:
        return [None] * cases.count
    return [fingerprint(row) for row in cases.rows]
