"""Picking a split's cases out of the data, in the kind of container that was given."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any


class Subset(Sequence[Any]):
    """Some cases of a map-style dataset, loaded only when asked for."""

    def __init__(self, dataset: Any, indices: list[int]) -> None:
        self.dataset = dataset
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Subset(self.dataset, self.indices[index])
        return self.dataset[self.indices[index]]


class Joined(Sequence[Any]):
    """One map-style dataset followed by another."""

    def __init__(self, first: Any, second: Any) -> None:
        self.datasets = [first, second]

    def __len__(self) -> int:
        return sum(map(len, self.datasets))

    def __getitem__(self, index: Any) -> Any:
        position = range(len(self))[index]
        if isinstance(position, range):
            return Subset(self, list(position))
        first, second = self.datasets
        return first[position] if position < len(first) else second[position - len(first)]


def take(data: Any, indices: list[int]) -> Any:
    if hasattr(data, "iloc"):
        return data.iloc[indices]
    if isinstance(data, (list, tuple, range)):
        cases = [data[index] for index in indices]
        return tuple(cases) if isinstance(data, tuple) else cases
    if hasattr(data, "shape") and hasattr(data, "dtype"):
        return data.tocsr()[indices] if hasattr(data, "tocsr") else data[indices]
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data and isinstance(data, torch_data.Dataset):
        return torch_data.Subset(data, indices)
    return Subset(data, indices)
