"""A value per case for a table to use, from a stored column of the data or from a sequence that the caller gives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import Any

from foldrunner.core.options.matching import matching_column, natural_order
from foldrunner.core.options.spelling import spell
from foldrunner.core.store.case_table import CaseTable
from foldrunner.errors import ArgumentError, suggest


def per_case(given: Any, argument: str, table: CaseTable, count: int) -> list[Any]:
    """A missing value is `None`."""
    if isinstance(given, str):
        return table.columns[_column_named(given, argument, table)]
    if not isinstance(given, Iterable) or isinstance(given, (Mapping, Set, bytes)) or getattr(given, "ndim", 1) == 0:
        raise ArgumentError(
            f"{argument} must be the name of a column, or a sequence with a value per case, not a "
            f"{type(given).__name__}."
        )
    values = given.to_numpy() if hasattr(given, "to_numpy") else given
    values = [_plain(value) for value in values]
    if len(values) != count:
        raise ArgumentError(f"{argument} has {len(values):,} values, but the run's data has {count:,} cases.")
    return values


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    is_missing = (isinstance(value, float) and value != value) or type(value).__name__ in ("NAType", "NaTType")
    return None if is_missing else value


def _column_named(name: str, argument: str, table: CaseTable) -> str:
    column: str | None = matching_column(name, table.columns)
    if column is not None:
        return column
    given, instead = spell(argument, name), "From Python, pass a sequence with a value per case."
    if table.why_absent:
        raise ArgumentError(f"{given} names a column. {table.why_absent} {instead}")
    if name in table.left_out:
        raise ArgumentError(f"{given} is a column that runs do not store: too large, or not of plain values. {instead}")
    if not table.columns:
        raise ArgumentError(f"{given} names a column, but the cases have none. {instead}")
    raise ArgumentError(f"{given} is not a column of the data. {suggest(name, table.columns)}")


def case_name(table: CaseTable, index: int) -> str:
    """As the data list calls it, or else by its position."""
    names = [str(table.columns[column][index]) for column in table.naming]
    return ", ".join(names) or f"case {index}"


def in_order(values: Iterable[Any]) -> list[Any]:
    """The distinct ones: numbers, then texts with `site2` before `site10`, then the missing."""

    def key(value: Any) -> tuple[int, Any]:
        if isinstance(value, (int, float)):
            return 0, value
        return 2 if value is None else 1, natural_order(value)

    return sorted(set(values), key=key)
