"""Matches a pandas Series or DataFrame with cases by its labels. After a sort or a shuffle, positions would not do."""

from __future__ import annotations

from typing import Any

from foldrunner.core.options.checks import is_instance


def has_index(value: Any) -> bool:
    return is_instance(value, "pandas", "Series") or is_instance(value, "pandas", "DataFrame")


def only_counts(index: Any) -> bool:
    """Tells whether an index counts from 0, as that of a new frame does, or again in each of several joined batches."""
    if index.dtype.kind not in "iu":
        return False
    previous = -1
    for label in index.tolist():
        if label not in (0, previous + 1):
            return False
        previous = label
    return True


def align(values: Any, labels: Any, *, may_be_new: bool) -> Any | None:
    """Returns the values in the order of `labels`, or `None` if it cannot be told which value is whose.

    With `may_be_new`, an index that only counts was chosen by nobody, and the values are in order already. If it also
    has the very labels in another order, both readings are possible.
    """
    if values.index.equals(labels):
        return values
    has_the_labels = values.index.is_unique and labels.isin(values.index).all()
    if may_be_new and only_counts(values.index):
        return None if has_the_labels and labels.is_unique else values
    return values.loc[labels] if has_the_labels else None


def align_with_rows(values: Any, column: list[Any] | None, *, is_file: bool) -> Any | None:
    """Returns the values in the order of data that has no index, or `None` if it cannot be told which is whose.

    The data may have been made from a frame before or after that was sorted, so shuffled row numbers have two readings.
    `column` is the data's column of the values' name, which settles it if it is equal.
    """
    labels, rows = values.index.tolist(), list(range(len(values)))
    if labels == rows or _is_column(values, column):
        return values
    if set(labels) != set(rows):
        return None if is_file else values  # a file's rows have no other labels than their numbers
    aligned = values.loc[rows]
    return aligned if _is_column(aligned, column) else None


def _is_column(values: Any, column: list[Any] | None) -> bool:
    """Compares cells as a file keeps them: 1.0 equals 1 and "1.0", and a missing value equals another."""
    if column is None or len(column) != len(values):
        return False
    for value, is_missing, cell in zip(values.tolist(), values.isna().tolist(), column, strict=True):
        is_equal = str(cell) in ("None", "nan", "") if is_missing else str(value) == str(cell) or value == cell
        if not is_equal:
            return False
    return True


def plain_labels(index: Any) -> list[int | str]:
    """Returns an index's labels in a form that JSON keeps."""
    return [label if type(label) is int else str(label) for label in index.tolist()]
