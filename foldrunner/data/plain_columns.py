"""Takes from the cases what results are later broken down by: columns of plain values, groups and the folds' names.

Reading a run never unpickles its data, so whatever a table needs of it is set aside when the run is planned.
"""

from __future__ import annotations

import datetime
import numbers
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from foldrunner.core.options.alignment import has_index, plain_labels
from foldrunner.core.store.case_table import CaseTable
from foldrunner.data.cases import Cases, Labels, is_missing

if TYPE_CHECKING:
    from foldrunner.data.splits import Division

_MOST_VALUES = 2_000_000  # a table of features is not stored twice
_LEAST_COLUMNS = 8
_MOST_MEAN_LENGTH = 500  # of a column's texts: documents are no labels


class _NotPlain(Exception):
    pass


def case_table(
    cases: Cases, division: Division, groups: list[Any] | None, group_column: Any, class_column: Any
) -> CaseTable:
    """Collects the columns of plain values. Those that the call names are kept however large the table."""
    room = max(_LEAST_COLUMNS, _MOST_VALUES // cases.count)
    kept: dict[Any, list[Any]] = {}
    for name in _by_priority(cases, [group_column, class_column, division.column]):
        if len(kept) == room:
            break
        values = plain_column(cases.column(name))
        if values is not None:
            kept[name] = values
    columns = {str(name): kept[name] for name in cases.columns if name in kept}
    codes = None if groups is None else Labels.as_split_by(groups).codes.tolist()
    left_out = [str(name) for name in cases.columns if name not in kept]
    fold_names = _fold_names(cases, division, groups)
    of_groups = None if group_column is None else str(group_column)
    index = plain_labels(cases.data.index) if has_index(cases.data) else None
    return CaseTable(columns, codes, left_out, fold_names, of_groups, index, is_file=cases.datalist is not None)


def _fold_names(cases: Cases, division: Division, groups: list[Any] | None) -> dict[str, Any]:
    """Names each split by its value in the column of folds, or by the one group that it validates."""
    values = groups if division.column is None else cases.column(division.column)
    if values is None:
        return {}
    names = {}
    for split, (_, val) in zip(division.splits, division.sides, strict=True):
        name = values[val[0]]
        if division.column is None and any(str(values[index]) != str(name) for index in val):
            return {}
        try:
            names[split.info(0).name] = _plain(name)
        except _NotPlain:
            names[split.info(0).name] = str(name)
    return names


def _by_priority(cases: Cases, first: Sequence[Any]) -> list[Any]:
    """Orders the columns by their use in results. Among features, a target is most often the first or the last."""
    named = [name for name in first if name is not None]
    return list(dict.fromkeys([*named, *cases.descriptive_columns, *cases.columns[:1], *reversed(cases.columns)]))


def plain_column(values: list[Any]) -> list[Any] | None:
    """Returns a column as a run stores it, or `None` if it stores no such column."""
    try:
        plain = [_plain(value) for value in values]
    except _NotPlain:
        return None
    length = sum(len(value) for value in plain if isinstance(value, str))
    return plain if length <= _MOST_MEAN_LENGTH * len(plain) else None


def _plain(value: Any) -> Any:
    if type(value) in (bool, int, str):
        return value
    if is_missing(value):
        return None
    if isinstance(value, (float, str)):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, datetime.date):
        return value.isoformat()
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):  # a scalar of NumPy or torch
        value = value.item()
    if isinstance(value, int):
        return value
    if isinstance(value, numbers.Real):
        return float(value)
    raise _NotPlain
