"""The files that the cases name. They are stamped at each call, since native readers open them unseen."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import Any

import numpy as np

from foldrunner.core.options.checks import is_instance
from foldrunner.data.cases import Cases
from foldrunner.data.names import texts_in
from foldrunner.data.splits import Indices

_MOST_MISSES = 2_000  # texts that name no file, before the first that does: the data is then of another kind


def listed_files(cases: Cases, only: Indices | None = None) -> Iterator[tuple[str, int, int]]:
    """The path, time and size of each, or `only` of those cases. A folder, as of a DICOM series, gives its files."""
    misses, has_found = 0, False
    seen = set()
    for text in texts_in(_rows(cases, only), levels=4):
        if text in seen or not ("." in text or "/" in text) or text.strip("./") == "":
            continue
        seen.add(text)
        try:
            status = os.stat(text)
        except (OSError, ValueError):
            misses += 1
            if misses > _MOST_MISSES and not has_found:
                return
            continue
        has_found = True
        if stat.S_ISREG(status.st_mode):
            yield os.path.abspath(text), status.st_mtime_ns, status.st_size
        elif stat.S_ISDIR(status.st_mode):
            yield from _files_in(os.path.abspath(text))


def _files_in(folder: str) -> Iterator[tuple[str, int, int]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_file() and not entry.name.startswith("."):
                yield entry.path, entry.stat().st_mtime_ns, entry.stat().st_size


def _rows(cases: Cases, only: Indices | None) -> Any:
    data = cases.data
    if is_instance(data, "pandas", "DataFrame"):
        data = data if only is None else data.iloc[only]
        columns = [column.tolist() for _, column in data.select_dtypes(exclude=["number", "bool"]).items()]
        return [data.index.tolist(), *columns]
    rows = data if cases.datalist else cases.rows
    if isinstance(rows, np.ndarray):
        rows = rows.tolist() if rows.dtype.kind in "OU" else None
    return rows if only is None or rows is None else [rows[index] for index in only.tolist()]
