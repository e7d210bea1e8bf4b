"""Tells the cases of tensors and datasets apart without loading any, by what each object holds.

Loading them all is no way to compare them: it may take hours, draws random augmentations, and may touch the GPU.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foldrunner.core.options.checks import is_instance
from foldrunner.core.trial.subsets import Joined, Subset
from foldrunner.data.names import texts_in

_TORCH = "torch.utils.data"
_MOST_PARTS = 8  # of a case, such as its image and its mask, each from a dataset of its own


@dataclass(frozen=True)
class Position:
    """All that is known of a case whose dataset shows neither its file nor its values."""

    dataset: int
    index: int


@dataclass(frozen=True)
class Hint:
    """A key from something that the dataset holds, but may not use: an index of patches, or the other half's folder."""

    key: Hashable


def case_keys(data: Any) -> Sequence[Hashable]:
    """Equal for the same case: its file's path, a hash of its values, a `Hint`, or else its `Position`."""
    return _Finder().keys(data)


class _Finder:
    def __init__(self) -> None:
        self._known: dict[int, Sequence[Hashable]] = {}

    def keys(self, data: Any) -> Sequence[Hashable]:
        if id(data) not in self._known:
            # Set first, since a dataset may refer to itself.
            self._known[id(data)] = [Position(id(data), index) for index in range(_length(data) or 0)]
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
        if _is_array(data):
            return [hash(_comparable(row).tobytes()) for row in data]
        if hasattr(data, "tocsr"):
            return [hash((row.indices.tobytes(), row.data.tobytes())) for row in data.tocsr().sorted_indices()]
        for keys in self._from_attributes(data):
            if len(set(keys)) == len(data):  # else they are classes, or a file that holds many cases
                return keys
        return None

    def _from_attributes(self, data: Any) -> Iterator[Sequence[Hashable]]:
        """From those that have an entry per case, the most telling first."""
        attributes = list(getattr(data, "__dict__", {}).values())
        for value in list(attributes):
            if isinstance(value, (list, tuple, dict)) and len(value) <= _MOST_PARTS:
                attributes += value.values() if isinstance(value, dict) else value
        per_case = [value for value in (data, *attributes) if _length(value) == len(data)]
        yield from _listed_files(per_case, attributes)
        for value in per_case:
            if _is_array(value) and value.ndim > 1:  # one number per case may be its class
                yield list(map(Hint, self.keys(value)))
            elif value is not data and is_instance(value, _TORCH, "Dataset"):
                yield self.keys(value)


def _listed_files(per_case: list[Any], attributes: list[Any]) -> Iterator[Sequence[Hashable]]:
    """Of each column of texts that name files, by themselves or in a folder that the dataset holds."""
    folders = [value for value in attributes if isinstance(value, (str, os.PathLike)) and os.path.isdir(value)]
    columns = [column for value in per_case for column in _text_columns(value)]
    for exists in (os.path.isfile, os.path.isdir):
        for column in columns:
            firsts = {os.path.realpath(os.path.join(folder, column[0])): folder for folder in (*folders, os.curdir)}
            fitting = [folder for first, folder in firsts.items() if exists(first)]
            if fitting:
                paths = [os.path.realpath(os.path.join(fitting[0], name)) for name in column]
                yield paths if len(fitting) == 1 else list(map(Hint, paths))


def _is_array(value: Any) -> bool:
    """A memory map is not, since it is on disk."""
    return is_instance(value, "torch", "Tensor") or (type(value) is np.ndarray and value.dtype.kind in "biuf")


def _comparable(row: Any) -> NDArray[np.float32]:
    """A copy in another precision is the same case."""
    if is_instance(row, "torch", "Tensor"):
        row = row.detach().cpu().float()
    return np.asarray(row, np.float32)


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except Exception:  # any attribute may be asked, such as a closed file
        return None


def _text_columns(entries: Any) -> list[tuple[str, ...]]:
    """The first text of every entry, the second of every entry, and so on."""
    if is_instance(entries, "pandas", "DataFrame"):
        entries = entries.select_dtypes(exclude=["number", "bool"])
    if hasattr(entries, "iloc"):
        entries = entries.to_numpy()
    if isinstance(entries, np.ndarray) and entries.dtype.kind in "OU":
        entries = entries.tolist()
    if not isinstance(entries, (list, tuple)):
        return []
    return list(zip(*(texts_in(entry, levels=2) for entry in entries), strict=False))
