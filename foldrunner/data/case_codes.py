"""Values that cases hold, such as their group or their files, as numbers: many splits are then quick to check."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from foldrunner.data.names import quoted
from foldrunner.data.splits import Indices, group_labels
from foldrunner.errors import listing

_EXAMPLES = 3


class Labels:
    """A value per case, or per entry of `owners`, which gives its case. `None` is equal to no other value."""

    def __init__(self, values: Iterable[Any], owners: Sequence[int] | None = None) -> None:
        numbers: dict[Any, int] = {}
        keys = ((index,) if value is None else value for index, value in enumerate(values))
        self.codes = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
        self.values = list(numbers)  # by code
        self._owners = None if owners is None else np.array(owners, np.int64)

    @classmethod
    def as_split_by(cls, values: list[Any]) -> Labels:
        """Of groups or classes, which count as equal where they do for a splitter."""
        return cls(group_labels(values).tolist())

    def counts(self, side: Indices) -> Indices:
        """How often these cases hold each value, by code."""
        entries = side if self._owners is None else np.isin(self._owners, side)
        return np.bincount(self.codes[entries], minlength=len(self.values))

    def shared(self, one: Indices, other: Indices) -> Indices:
        """The codes of the values that both sets of cases hold."""
        return np.flatnonzero((self.counts(one) > 0) & (self.counts(other) > 0))

    def holders(self, codes: Indices) -> Indices:
        """The cases that hold any of these."""
        entries = np.flatnonzero(np.isin(self.codes, codes))
        return entries if self._owners is None else np.unique(self._owners[entries])

    def examples(self, codes: Iterable[Any]) -> str:
        return listing((quoted(self.values[code]) for code in codes), _EXAMPLES)
