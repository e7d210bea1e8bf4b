"""The files that belong to cases, in whatever column, as opposed to those that serve many, such as an atlas.

The audit warns of a case's file on both sides of a split. A file that serves many is meant to be on both.
"""

from __future__ import annotations

import os
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from foldrunner.core.options.matching import simplified
from foldrunner.data.case_codes import Labels
from foldrunner.data.names import is_file_name, is_id_name, stem, texts_in, words

Columns = Mapping[Any, list[Any]]

_PATH_WORDS = {"path", "filepath", "file", "filename", "dir", "directory", "folder", "image", "fixed", "moving"}
_FOLDER_WORDS = {"dir", "directory", "folder", "subfolder", "subdir", "root", "path"}
_CLASS_WORDS = {"label", "class", "category"}
_COMMON_WORDS = {"atlas", "template", "calibration", "config", "protocol", "site", "scanner", "bvec", "bval", "lut"}
_STAND_IN_WORDS = _COMMON_WORDS | {"empty", "blank", "dummy", "none", "zeros", "placeholder", "reference", "ref"}
_ADDRESS = re.compile(r"[\w.+-]+(@[A-Za-z][\w.-]+|\.(com|org|net|edu|gov))")  # of e-mail, or of a web site
_FEW = 8  # files in a column
_NEARLY_ALL = 0.9  # of the cases
_MANY = 0.15  # of the cases
_FAR_MORE = 4  # times as many cases as the usual file has


def repeated_files(columns: Columns, folder: str, group_column: Any) -> Labels:
    """The files that several cases have. Relative paths start at `folder`."""
    owners: list[int] = []
    files: list[str] = []
    stand_ins: set[str] = set()
    for name, values in columns.items():
        named = set(words(name))
        found = _files_in(name, values)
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
    entries = [(case, file) for case in sorted(files_of) for file in sorted(files_of[case] & repeated)]
    return Labels([file for _, file in entries], [case for case, _ in entries])


def _files_in(name: Any, values: list[Any]) -> list[tuple[int, str]]:
    """Each file or folder that the column names, with its case."""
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
    endings = {}
    for text in {text for _, text in found}:
        if is_file_name(text) and not _ADDRESS.fullmatch(text):
            endings[text] = text.rpartition(".")[2].lower()
    # Files share their endings, which names such as anna.meyer do not.
    is_of_files = is_path or len(set(endings.values())) * 2 <= len(endings) or len(endings) == 1
    if endings and is_of_files:
        return [(case, text) for case, text in found if text in endings]
    folders = [(case, text) for case, text in found if "/" in text or "\\" in text]  # as of a DICOM series
    is_one_per_case = len({text for _, text in folders}) * 2 > len(values)
    return folders if is_path and is_one_per_case else []


def _parent_folders(name: Any, found: list[tuple[int, str]], columns: Columns, group_column: Any) -> list[Any] | None:
    """The column that tells equal bare names apart, as `series` does for the `0001.dcm` of each."""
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
    """Those of nearly all cases, and those that go with far more other files than usual, such as an empty mask."""
    different = set(map(frozenset, cases))  # so that a repeated row counts once
    company = Counter(file for files in different for file in files)
    usual = statistics.median(company.values())
    common = set()
    for file, count in company.items():
        if uses[file] >= _NEARLY_ALL * len(cases):
            common.add(file)
        elif count >= _FAR_MORE * usual:
            is_named_so = file in stand_ins or not _STAND_IN_WORDS.isdisjoint(words(stem(file)))
            if is_named_so or count >= _MANY * len(different):
                common.add(file)
    return common
