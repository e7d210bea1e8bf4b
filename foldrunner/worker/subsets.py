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
