"""Tells the cases of tensors and datasets apart without loading any, by what each object holds.

Loading is no way to compare them: it may take hours, draws random augmentations, and may touch the GPU.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foldrunner.data.names import texts_in
from foldrunner.options.checks import is_instance

_MOST_WRAPPERS = 8  # a dataset may refer to itself


@dataclass(frozen=True)
class Position:
    """All that is known of a case whose dataset shows neither its file nor its values."""

    dataset: int
    index: int


def case_keys(data: Any, depth: int = 0) -> Sequence[Hashable]:
    """Equal for the same case: its file's path, a hash of its values, or else its `Position`."""
    if hasattr(data, "datasets"):
        return [key for part in data.datasets for key in case_keys(part, depth)]
    if hasattr(data, "dataset") and hasattr(data, "indices"):
        whole = case_keys(data.dataset, depth)
        return [whole[index] for index in data.indices]
    if is_instance(data, "torch.utils.data", "TensorDataset"):
        return list(zip(*map(case_keys, data.tensors), strict=True))
    if is_instance(data, "torch", "Tensor"):
        rows = data.detach().cpu().reshape(len(data), -1)
        return [hash(row.double().numpy().tobytes()) for row in rows]
    if type(data) is np.ndarray and data.dtype != object:  # not a memory map, which is on disk
        return [hash(row.tobytes()) for row in data]
    if hasattr(data, "tocsr"):
        return [hash((row.indices.tobytes(), row.data.tobytes())) for row in data.tocsr().sorted_indices()]
    for keys in _keys_from_attributes(data, depth):
        if len(set(keys)) == len(data):  # else they are classes, or a file that holds many cases
            return keys
    return [Position(id(data), index) for index in range(len(data))]


def _keys_from_attributes(data: Any, depth: int) -> Iterator[Sequence[Hashable]]:
    """From those that have an entry per case, the most telling first."""
    attributes = list(getattr(data, "__dict__", {}).values())
    folders = [value for value in attributes if isinstance(value, (str, os.PathLike)) and os.path.isdir(value)]
    per_case = [value for value in (data, *attributes) if _length(value) == len(data)]
    columns = [column for value in per_case for column in _text_columns(value)]
    for exists in (os.path.isfile, os.path.isdir):
        for column in columns:
            for folder in (*folders, os.curdir):
                if exists(os.path.join(folder, column[0])):
                    yield [os.path.abspath(os.path.join(folder, name)) for name in column]
    for value in per_case:
        is_array = type(value) is np.ndarray or is_instance(value, "torch", "Tensor")
        if is_array and value.ndim > 1:  # one number per case may be its class, or its place in some file
            yield case_keys(value)
        elif value is not data and is_instance(value, "torch.utils.data", "Dataset") and depth < _MOST_WRAPPERS:
            yield case_keys(value, depth + 1)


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
