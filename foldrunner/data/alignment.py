"""Matches a pandas Series with the cases by index: after a shuffle or a sort, positions pair the wrong rows."""

from __future__ import annotations

from typing import Any

from foldrunner.core.options.checks import is_instance


def align(values: Any, data: Any, argument: str) -> tuple[Any, str | None]:
    """The values in the data's order, and a warning if index and position give two readings."""
    if not (_has_index(values) and _has_index(data)) or values.index.equals(data.index) or _is_column(values, data):
        return values, None
    if values.index.is_unique and data.index.isin(values.index).all():
        matched = values.loc[data.index]
        if _is_column(matched, data) or _are_equal(matched, values):
            return matched, None
        return matched, (
            f"The index of {argument} is in another order than that of the data, so they are matched by index. "
            "Give both one index, or pass its .to_numpy() to match by position."
        )
    # A Series made from a bare list has an index that nobody chose, so its order is all that it says.
    is_plain_list = getattr(values, "name", None) is None and values.index.tolist() == list(range(len(values)))
    if is_plain_list and not data.index.isin(values.index).any():
        return values, None
    return values, (
        f"The index of {argument} cannot be matched with that of the data, so its values may belong to other cases. "
        "They are taken in their order. Give both one index, or pass its .to_numpy() if that order is right."
    )


def _has_index(value: Any) -> bool:
    return is_instance(value, "pandas", "Series") or is_instance(value, "pandas", "DataFrame")


def _is_column(values: Any, data: Any) -> bool:
    """Whether the data's own column of that name confirms this order."""
    if values.ndim != 1 or data.ndim != 2 or values.name not in data.columns.tolist():
        return False
    return _are_equal(data[values.name], values)


def _are_equal(one: Any, other: Any) -> bool:
    return bool(one.reset_index(drop=True).astype(object).equals(other.reset_index(drop=True).astype(object)))
