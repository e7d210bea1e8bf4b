"""Compares and orders names that people typed."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Collection
from typing import Any


@functools.lru_cache(maxsize=1024, typed=True)  # asked of each key of each case
def simplified(name: Any) -> str:
    """Returns a text that is equal for names that differ only in letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", str(name)).casefold())


def matching_column(name: str, columns: Collection[Any]) -> Any:
    """Returns the column of this name, else the only one that is equal when `simplified`, else `None`."""
    if name in columns:
        return name
    wanted = simplified(name)
    alike = [column for column in columns if wanted and simplified(column) == wanted]
    return alike[0] if len(alike) == 1 else None


def natural_order(value: object) -> list[tuple[int, str]]:
    """Returns a sort key that puts `fold2` before `fold10`."""
    parts = re.split(r"([0-9]+)", str(value))
    return [(len(part) if position % 2 else 0, part) for position, part in enumerate(parts)]
