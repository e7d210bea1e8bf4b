"""Turns what trials saved for each case into the arrays that a score is computed from."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foldrunner.errors import ArgumentError

BARE = "prediction"  # the key of a number that was saved without one, as its column in predictions() is called
MOST_ARRAY_BYTES = 1024  # a larger array is a mask or a map, and holds no scores


def named_numbers(value: Any, name: str | None = None) -> Iterator[tuple[str, float]]:
    """Of one case, named as metrics are: `dice`, or `dice.0` and `dice.1` for a list."""
    if isinstance(value, np.ndarray):
        value = value.ravel().tolist() if value.dtype.kind != "c" else None
    if isinstance(value, dict):
        for key, item in value.items():
            yield from named_numbers(item, str(key) if name is None else f"{name}.{key}")
    elif isinstance(value, list) and len(value) == 1:
        yield from named_numbers(value[0], name)
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from named_numbers(item, f"{name or BARE}.{position}")
    elif isinstance(value, float) or (isinstance(value, int) and abs(value) <= sys.float_info.max):
        yield name or BARE, value


def numbers_under(key: str, values: Sequence[Any]) -> NDArray[np.float64] | None:
    """NaN for a case without a number there, and `None` if no case has one."""
    with contextlib.suppress(LookupError, TypeError, ValueError):  # the usual layout, without a walk through each
        numbers = np.array([value[key] for value in values])
        if numbers.ndim == 1 and numbers.dtype.kind in "biuf":
            return numbers.astype(float)
    found = [dict(named_numbers(value)).get(key) for value in values]
    if all(number is None for number in found):
        return None
    return np.array([math.nan if number is None else number for number in found], float)


def as_array(values: Sequence[Any]) -> NDArray[Any]:
    """As a metric's argument. Mappings become a structured array, so that `y_pred["risk"]` is a column."""
    if not all(isinstance(value, dict) for value in values):
        return _stacked(values)
    keys = dict.fromkeys(key for value in values for key in value)
    columns = {str(key): _stacked([value.get(key) for value in values]) for key in keys}
    if "" in columns:
        raise ArgumentError("A prediction has an empty key, which cannot name a column. Give it a name.")
    array = np.empty(len(values), [(key, column.dtype, column.shape[1:]) for key, column in columns.items()])
    for key, column in columns.items():
        array[key] = column
    return array


def _stacked(values: Sequence[Any]) -> NDArray[Any]:
    try:
        return np.array(values)
    except ValueError:  # their shapes differ
        array = np.empty(len(values), object)
        for position, value in enumerate(values):
            array[position] = value
        return array
