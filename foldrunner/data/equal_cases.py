"""Finds equal cases in data that lists no files: in arrays, tensors, tables of measurements and datasets.

A dataset is compared by what the object holds. Loading all its cases may take hours, draws random augmentations, and
may touch the GPU.
"""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foldrunner.core.options.checks import is_instance
from foldrunner.core.trial.trial import Joined, Subset
from foldrunner.data.cases import Cases, Indices
from foldrunner.data.names import is_id_name, texts_in

_NO_CHANCE = 0.001
_MOST_FEATURES = 100  # more numbers than this are not equal by chance
_TORCH = "torch.utils.data"
_MOST_PARTS = 8  # of a case, such as its image and its mask, each from a dataset of its own


def files_of_dataset(data: Any) -> list[str | None] | None:
    """Returns each case's file, if the dataset shows them."""
    if hasattr(data, "shape"):
        return None
    files = [key if isinstance(key, str) else None for key in _KeyFinder(reads_values=False).keys(data)]
    return files if any(files) else None


def equal_test_cases(joined: Cases, train: Indices, test: Indices) -> Indices:
    """Returns the test cases that equal a case in training, unless chance explains them."""
    keys: Sequence[Hashable]
    keys = _KeyFinder(reads_values=True).keys(joined.data) if joined.rows is None else joined.each_digest()
    trained = Counter(keys[index] for index in train)
    same = np.array([index for index in test if keys[index] in trained], np.int64)
    if not same.size:
        return same
    key = keys[same[0]]
    if isinstance(key, _Hint):
        twins = {keys[index]: index for index in train.tolist()}
        samples = {int(same[at]) for at in (0, len(same) // 2, -1)}
        if not all(_load_alike(joined.data, index, twins[keys[index]]) for index in samples):
            return same[:0]
        key = key.key
    if joined.rows is None and isinstance(key, (str, _Position)):
        return same
    if len(same) == 1 < len(test) and _may_be_equal_by_chance(joined, int(same[0])):
        return same[:0]
    return same if _chance_of(len(same), len(test), trained) < _NO_CHANCE else same[:0]


def _may_be_equal_by_chance(cases: Cases, index: int) -> bool:
    """Tells whether a case is a few measurements or a blank, and neither an id nor an image."""
    if cases.rows is None and not _is_array(cases.data):
        return True
    case = cases.data[index] if cases.rows is None else cases.rows[index]
    if isinstance(case, Mapping):
        return not any(map(is_id_name, case))
    if _is_array(case):
        values = _comparable(case)
        return values.size <= _MOST_FEATURES or bool(values.min() == values.max())
    return hasattr(case, "__len__") and not isinstance(case, str)


def _chance_of(same: int, tests: int, trained: Counter[Any]) -> float:
    """Returns the probability that so many test cases equal a case in training by chance.

    A new case equals one in training about as often as the training cases equal each other.
    """
    from scipy.stats import binom

    with_a_twin = sum(count for count in trained.values() if count > 1)
    return float(binom.sf(same - 1, tests, with_a_twin / trained.total()))


def _load_alike(data: Any, one: int, other: int) -> bool:
    try:
        first, second = Cases([data[one], data[other]]).each_digest()
    except Exception:  # its files may be on the nodes only; a trial reports any other cause
        return False
    return first == second


@dataclass(frozen=True)
class _Position:
    """Identifies a case whose dataset shows neither its file nor its values."""

    dataset: int
    index: int


@dataclass(frozen=True)
class _Hint:
    """Wraps a key from something that the dataset holds but may not use, such as an index of patches."""

    key: Hashable


class _KeyFinder:
    """Gives each case a key without loading it: its file's path, a hash of its values, a `_Hint` or a `_Position`."""

    def __init__(self, reads_values: bool) -> None:
        self._reads_values = reads_values
        self._known: dict[int, Sequence[Hashable]] = {}

    def keys(self, data: Any) -> Sequence[Hashable]:
        if id(data) not in self._known:
            # Set first, since a dataset may refer to itself.
            self._known[id(data)] = [_Position(id(data), index) for index in range(_length(data) or 0)]
            self._known[id(data)] = self._find(data) or self._known[id(data)]
        return self._known[id(data)]

    def _find(self, data: Any) -> Sequence[Hashable] | None:
        if isinstance(data, Joined) or is_instance(data, _TORCH, "ConcatDataset"):
            return [key for part in data.datasets for key in self.keys(part)]
        if isinstance(data, Subset) or is_instance(data, _TORCH, "Subset"):
            whole = self.keys(data.dataset)
            return [whole[index] for index in data.indices]
        if is_instance(data, _TORCH, "TensorDataset"):
            return self.keys(max(data.tensors, key=lambda tensor: tensor.numel()))  # not the classes or ids
        if hasattr(data, "shape") and not self._reads_values:
            return None
        if _is_array(data):
            return [hash(_comparable(row).tobytes()) for row in data]
        if hasattr(data, "tocsr"):
            return [hash((row.indices.tobytes(), row.data.tobytes())) for row in data.tocsr().sorted_indices()]
        for keys in self._from_attributes(data):
            if len(set(keys)) == len(data):  # else they are classes, or a file that holds many cases
                return keys
        return None

    def _from_attributes(self, data: Any) -> Iterator[Sequence[Hashable]]:
        """Yields keys from each attribute that has an entry per case, the most reliable first."""
        attributes = list(getattr(data, "__dict__", {}).values())
        for value in list(attributes):
            if isinstance(value, (list, tuple, dict)) and len(value) <= _MOST_PARTS:
                attributes += value.values() if isinstance(value, dict) else value
        per_case = [value for value in (data, *attributes) if _length(value) == len(data)]
        yield from _listed_files(per_case, attributes)
        for value in per_case:
            if _is_array(value) and value.ndim > 1:  # one number per case may be its class
                yield list(map(_Hint, self.keys(value)))
            elif value is not data and is_instance(value, _TORCH, "Dataset"):
                yield self.keys(value)


def _listed_files(per_case: list[Any], attributes: list[Any]) -> Iterator[Sequence[Hashable]]:
    """Yields the paths of each column of texts that name files, by themselves or in a folder that the dataset holds."""
    folders = [value for value in attributes if isinstance(value, (str, os.PathLike)) and os.path.isdir(value)]
    columns = [column for value in per_case for column in _text_columns(value)]
    real_folder = functools.cache(os.path.realpath)
    for exists in (os.path.isfile, os.path.isdir):
        for column in columns:
            firsts = {os.path.realpath(os.path.join(folder, column[0])): folder for folder in (*folders, os.curdir)}
            fitting = [folder for first, folder in firsts.items() if exists(first)]
            if fitting:
                places = (os.path.split(os.path.normpath(os.path.join(fitting[0], name))) for name in column)
                paths = [os.path.join(real_folder(folder), name) for folder, name in places]
                yield paths if len(fitting) == 1 else list(map(_Hint, paths))


def _is_array(value: Any) -> bool:
    """Tells whether a value is an array of numbers in memory, which a memory map is not."""
    return is_instance(value, "torch", "Tensor") or (type(value) is np.ndarray and value.dtype.kind in "biuf")


def _comparable(row: Any) -> NDArray[np.float32]:
    """Converts a case to one precision, as a copy in another precision is the same case."""
    if is_instance(row, "torch", "Tensor"):
        row = row.detach().cpu().float()
    return np.asarray(row, np.float32)


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except Exception:  # any attribute may be asked, such as a closed file
        return None


def _text_columns(entries: Any) -> list[tuple[str, ...]]:
    """Returns the first text of every entry, the second of every entry, and so on."""
    if is_instance(entries, "pandas", "DataFrame"):
        entries = entries.select_dtypes(exclude=["number", "bool"])
    if hasattr(entries, "iloc"):
        entries = entries.to_numpy()
    if isinstance(entries, np.ndarray) and entries.dtype.kind in "OU":
        entries = entries.tolist()
    if not isinstance(entries, (list, tuple)):
        return []
    return list(zip(*(texts_in(entry, levels=2) for entry in entries), strict=False))
