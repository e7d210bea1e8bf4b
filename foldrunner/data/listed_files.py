"""Finds the files that cases name: to notice a changed input, and to tell that two entries share a file.

A file that serves many cases, such as an atlas, is meant to be on both sides of a split, and belongs to no case.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from foldrunner.core.options.checks import is_instance
from foldrunner.core.options.matching import simplified
from foldrunner.data.cases import Cases, Indices, Labels
from foldrunner.data.names import is_file_name, is_fold_name, is_id_name, stem, texts_in, words

Columns = Mapping[Any, list[Any]]
FilesByColumn = Mapping[Any, list[tuple[int, str]]]  # each file or folder, after its case

_MOST_MISSES = 2_000  # texts that name no file, before the first that does: the data is then of another kind

_PATH_WORDS = {"path", "filepath", "file", "filename", "dir", "directory", "folder", "image", "fixed", "moving"}
_FOLDER_WORDS = {"dir", "directory", "folder", "subfolder", "subdir", "root", "path"}
_CLASS_WORDS = {"label", "class", "category"}
_COMMON_WORDS = {"atlas", "template", "calibration", "config", "protocol", "site", "scanner", "bvec", "bval", "lut"}
_STAND_IN_WORDS = _COMMON_WORDS | {"empty", "blank", "dummy", "none", "zeros", "placeholder", "reference", "ref"}
_MASK_WORDS = {"label", "labels", "mask", "masks", "seg", "segmentation", "annotation", "annotations", "target", "gt"}
_ARCHIVES = {"tar", "tgz", "zip", "parquet", "arrow", "lmdb", "sqlite", "db"}  # these hold many cases
_NOTES = {
    "csv",
    "tsv",
    "xlsx",
    "json",
    "jsonl",
    "xml",
    "yaml",
    "yml",
    "toml",
    "txt",
    "bval",
    "bvec",
    "pt",
    "pth",
    "ckpt",
}
_ADDRESS = re.compile(r"[\w.+-]+(@[A-Za-z][\w.-]+|\.(com|org|net|edu|gov))")  # of e-mail, or of a web site
_FEW = 8  # files in a column
_NEARLY_ALL = 0.9  # of the cases
_MANY = 0.15  # of the cases
_FAR_MORE = 4  # times as many cases as the usual file has


def listed_files(cases: Cases, only: Indices | None = None) -> Iterator[tuple[str, int, int]]:
    """Yields the path, time and size of each file that the cases name, or `only` those cases.

    Native readers open such files unseen by Python. A folder, as of a DICOM series, gives its files.
    """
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
            yield from _files_in_folder(os.path.abspath(text))


def _files_in_folder(folder: str) -> Iterator[tuple[str, int, int]]:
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
    rows = cases.resolved_rows
    if isinstance(rows, np.ndarray):
        rows = rows.tolist() if rows.dtype.kind in "OU" else None
    return rows if only is None or rows is None else [rows[index] for index in only.tolist()]


def case_identities(cases: Cases) -> list[str | None]:
    """Returns a text per case that is equal for two entries of one case."""
    # A large table of measurements is spared the walk through its rows.
    is_frame = hasattr(cases.data, "itertuples") and len(set(cases.columns)) == len(cases.columns) > 0
    has_no_files = is_frame and _identity(cases.data.head(1).to_dict("records")[0]) is None
    if has_no_files or cases.rows is None:
        return [None] * cases.count
    return [_identity(row) for row in cases.rows]


def _identity(case: Any) -> str | None:
    """Identifies a case by its files. Returns `None` without a file, as equal measurements may be two cases."""
    if not isinstance(case, Mapping):
        return _joined_paths(case) if is_file_name(case) else None
    image = _joined_paths(case.get("image"))
    if image is not None:
        return image
    if not any(map(is_file_name, case.values())):
        return None
    if not all(isinstance(value, (str, os.PathLike, int, float, type(None))) for value in case.values()):
        return None
    return ", ".join(str(case[key]) for key in sorted(case, key=str) if not is_fold_name(key))


def _joined_paths(value: Any) -> str | None:
    paths: Sequence[Any] = value if isinstance(value, (list, tuple)) else [value]
    if paths and all(isinstance(path, (str, os.PathLike)) and path for path in paths):
        return " + ".join(os.path.normpath(path) for path in paths)
    return None


def files_by_column(columns: Columns) -> FilesByColumn:
    return {name: _files_in_column(name, values) for name, values in columns.items()}


def image_files(columns: FilesByColumn) -> dict[int, list[str]]:
    """Returns the files of each case's image: those under `image`, or else in the first column that is not of masks."""
    for name in ["image"] if "image" in columns else columns:
        if not (_MASK_WORDS | _STAND_IN_WORDS).isdisjoint(words(name)):
            continue
        files: dict[int, list[str]] = defaultdict(list)
        for case, text in columns[name]:
            if name != "" or not files[case]:  # of a case without keys, the first file
                files[case].append(text)
        if files:
            return files
    return {}


def repeated_files(columns: Columns, by_column: FilesByColumn, folder: str, group_column: Any) -> Labels:
    """Returns the files that several cases have, except those that serve many. Relative paths start at `folder`."""
    owners: list[int] = []
    files: list[str] = []
    stand_ins: set[str] = set()
    for name, found in by_column.items():
        named = set(words(name))
        if named & _COMMON_WORDS and len({text for _, text in found}) <= _FEW:
            continue
        parents = _parent_folders(name, found, columns, group_column)
        paths = [_normal(f"{parents[case]}/{text}" if parents else text, folder) for case, text in found]
        owners += [case for case, _ in found]
        files += paths
        if named & _STAND_IN_WORDS:
            stand_ins.update(paths)
    if len(set(files)) == len(files):
        return Labels([], [])

    files_of: dict[int, set[str]] = defaultdict(set)
    for case, file in zip(owners, files, strict=True):
        files_of[case].add(file)
    uses = Counter(file for held in files_of.values() for file in held)
    repeated = {file for file, count in uses.items() if count > 1}
    repeated -= _common_files(list(files_of.values()), uses, stand_ins)
    entries = []
    for case in sorted(files_of):
        # Beside a file of the case's own, a shared table or file of settings describes many cases.
        passed_over = _ARCHIVES | _NOTES if files_of[case] - repeated else _ARCHIVES
        entries += [(case, file) for file in sorted(files_of[case] & repeated) if _ending(file) not in passed_over]
    return Labels([file for _, file in entries], [case for case, _ in entries])


def _ending(file: str) -> str:
    return file.lower().removesuffix(".gz").rpartition(".")[2]


def _files_in_column(name: Any, values: list[Any]) -> list[tuple[int, str]]:
    """Returns each file or folder that the column names, with its case."""
    kinds = set(map(type, values))
    if kinds <= {int, float, bool, type(None)}:
        return []
    if kinds == {str}:
        found = [(case, text) for case, text in enumerate(values) if text]
    else:
        found = [(case, text) for case, value in enumerate(values) for text in texts_in(value, levels=3) if text]
    if name == "image":
        return found
    is_path = not _PATH_WORDS.isdisjoint(words(name))
    texts = {text for _, text in found}
    endings = {text: _ending(text) for text in texts if is_file_name(text) and not _ADDRESS.fullmatch(text)}
    # Files share their endings, which names such as anna.meyer or E.coli do not.
    if endings and (is_path or len(set(endings.values())) * 2 <= len(endings)):
        return [(case, text) for case, text in found if text in endings]
    folders = [(case, text) for case, text in found if "/" in text or "\\" in text]  # as of a DICOM series
    is_one_per_case = len({text for _, text in folders}) * 2 > len(values)
    return folders if is_path and is_one_per_case else []


def _parent_folders(name: Any, found: list[tuple[int, str]], columns: Columns, group_column: Any) -> list[Any] | None:
    """Returns the column that tells equal bare names apart, as `series` does for the `0001.dcm` of each series."""
    names = {text for _, text in found}
    if len(names) == len(found) or any("/" in text for text in names):
        return None
    for other, values in columns.items():
        if other == name or any(map(is_file_name, values)):
            continue
        if simplified(other) in _FOLDER_WORDS or _FOLDER_WORDS.intersection(words(other)[-1:]):
            return values
        is_class = not _CLASS_WORDS.isdisjoint(words(other))
        if is_class or other == group_column or is_id_name(other):
            paths = {(str(values[case]), text) for case, text in found}
            parents = {parent for parent, _ in paths}
            # A file with two of many labels is listed twice too. In a folder per class, most names are in each.
            is_dense = not is_class or len(paths) * 2 > len(names) * len(parents)
            tells_all_apart = len(paths) == len(found)
            both_repeat = len(found) >= 1.5 * max(len(names), len(parents))  # a row's own id tells anything apart
            if is_dense and tells_all_apart and both_repeat:
                return values
    return None


def _normal(text: str, folder: str) -> str:
    path = os.path.normpath(text.replace("\\", "/"))
    if path.startswith("../"):
        path = os.path.normpath(os.path.join(folder, path))
    return path.removeprefix(folder + "/")


def _common_files(cases: list[set[str]], uses: Counter[str], stand_ins: set[str]) -> set[str]:
    """Returns the files of nearly all cases, and those in far more cases than usual, such as an empty mask."""
    different = set(map(frozenset, cases))  # so that a repeated row counts once
    row_counts = Counter(file for files in different for file in files)
    usual = statistics.median(row_counts.values())
    common = set()
    for file, count in row_counts.items():
        is_in_far_more = count >= _FAR_MORE * usual and (file in stand_ins or count >= _MANY * len(different))
        is_named_so = count > usual and not _STAND_IN_WORDS.isdisjoint(words(stem(file)))
        if uses[file] >= _NEARLY_ALL * len(cases) or is_in_far_more or is_named_so:
            common.add(file)
    return common
