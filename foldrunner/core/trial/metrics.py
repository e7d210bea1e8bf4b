"""Turns what libraries give as metrics into named numbers: `{"dice": [0.9, 0.8]}` is `dice.0` and `dice.1`."""

from __future__ import annotations

import dataclasses
import math
import numbers
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from foldrunner.core.options.checks import is_instance
from foldrunner.core.store.records import MAX_METRIC_BYTES
from foldrunner.errors import FoldrunnerError

_BYTES_PER_NUMBER = 24
_MOST_ITEMS = 1000  # a larger array holds predictions or a curve, not a number per class
_MOST_IN_ONE_VALUE = 5000  # through all its levels
_MOST_WITHOUT_A_NAME = 20  # a larger array, frame or tuple is a value, unless it is under a key
_DEEPEST = 8


class MetricError(FoldrunnerError, TypeError):
    """A task gave nothing that is a metric."""


def _unmasked(value: Any) -> Any:
    """Turns masked numbers into NaN, as they would read as 0."""
    return value.astype(float).filled(math.nan) if is_instance(value, "numpy.ma", "MaskedArray") else value


def as_number(value: Any) -> float | None:
    """Converts a scalar of Python, NumPy or torch. A tensor is copied out, so that its graph is not kept alive."""
    try:
        value = _unmasked(value)
        if not isinstance(value, numbers.Real) and hasattr(value, "item"):
            value = value.item()
        if isinstance(value, numbers.Real) or is_instance(value, "decimal", "Decimal"):
            return float(value)
    except (ValueError, RuntimeError, TypeError, OverflowError):
        pass
    return None


@dataclasses.dataclass
class Metrics:
    """Named numbers. `left_out` says of each value that is no metric what it is; it never costs the others."""

    numbers: dict[str, float] = dataclasses.field(default_factory=dict)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    # Each value with as many rows as the split has cases: predictions, unless another split's trial shows otherwise.
    undecided: list[dict[str, float]] = dataclasses.field(default_factory=list)

    def warnings(self) -> dict[str, str]:
        return {name: f"{name!r} is left out of the metrics: it is {what}." for name, what in self.left_out.items()}

    def add(self, name: str, value: Any, depth: int = 0) -> None:
        number = as_number(value)
        if number is not None:
            if name in self.numbers:
                self.left_out[name] = "the name of two values, of which the first is kept"
            self.numbers.setdefault(name, number)
            return
        try:
            parts = _parts_of(value) if depth < _DEEPEST else None
        except Exception:  # reading a lazy value can fail in any way
            parts = None
        if parts is None:
            self.left_out[name] = f"{_describe(value)}, and not a number or up to {_MOST_ITEMS:,} of them"
            return
        for key, part in parts:
            self.add(f"{name}.{_as_name(key)}", part, depth + 1)


def as_metrics(values: Mapping[Any, Any]) -> Metrics:
    metrics = Metrics()
    for name, value in values.items():
        known = len(metrics.numbers)
        metrics.add(_as_name(name), value)
        added = len(metrics.numbers) - known
        if added > _MOST_IN_ONE_VALUE:
            for _ in range(added):
                metrics.numbers.popitem()
            metrics.left_out[_as_name(name)] = f"{added:,} numbers, which belong in a file in trial.dir"
    if sum(len(name) + _BYTES_PER_NUMBER for name in metrics.numbers) > MAX_METRIC_BYTES:
        raise MetricError(f"{len(metrics.numbers):,} metrics take over 1 MiB. Save bulk results as files in trial.dir.")
    return metrics


def returned_metrics(value: Any) -> Metrics:
    """Reads a value that is meant to be all metrics, as a command's metrics.json is."""
    return Metrics() if value is None else as_metrics(_named_parts(value))


def _named_parts(value: Any) -> Mapping[Any, Any]:
    value = _unwrapped(value)
    fields = _fields_of(value) if as_number(value) is None else None
    return {"score": value} if fields is None else fields


def _unwrapped(value: Any) -> Any:
    """Takes the mapping out of a list of one, as Lightning's validate() and test() give it."""
    return value[0] if isinstance(value, list) and len(value) == 1 and isinstance(value[0], Mapping) else value


def metrics_in_result(value: Any, cases: int | None = None) -> Metrics:
    """Finds the metrics in a task's result. The rest is kept as a value, so only a likely slip is `left_out`.

    Args:
        cases: The number of validation cases. A long array with as many rows holds predictions.
    """
    try:
        if not _has_names(value) and _count(value) > _MOST_WITHOUT_A_NAME:
            return Metrics()
        parts = _named_parts(value)
        metrics = as_metrics({name: part for name, part in parts.items() if not _is_per_case(part, cases)})
        per_case = [as_metrics({name: part}).numbers for name, part in parts.items() if _is_per_case(part, cases)]
    except (MetricError, RecursionError):  # too many numbers, or a list that holds itself
        return Metrics()
    texts = {_as_name(name) for name, part in parts.items() if _is_a_number_as_text(part)}
    slips = {name: what for name, what in metrics.left_out.items() if name in texts or name in metrics.numbers}
    return Metrics(metrics.numbers, slips, [numbers for numbers in per_case if numbers])


def is_only_metrics(value: Any) -> bool:
    """Tells whether the metrics say all of a task's result: it is `None`, a number or a flat mapping of numbers."""
    parts = value.values() if isinstance(value, dict) and len(value) <= _MOST_IN_ONE_VALUE else [value]
    return value is None or all(as_number(part) is not None for part in parts)


def _has_names(value: Any) -> bool:
    if is_instance(value, "pandas", "Series"):
        return all(isinstance(label, str) for label in value.index)
    return not is_instance(value, "pandas", "DataFrame") and _fields_of(value) is not None


def _is_per_case(value: Any, cases: int | None) -> bool:
    rows = (len(value),) if isinstance(value, (list, tuple, Mapping)) else getattr(value, "shape", None)
    return cases is not None and cases > _MOST_WITHOUT_A_NAME and isinstance(rows, tuple) and rows[:1] == (cases,)


def _is_a_number_as_text(value: Any) -> bool:
    return isinstance(value, str) and value.strip(" -%").replace(".", "", 1).isdecimal()


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    """Returns the parts of a value whose parts have names."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    is_labelled = is_instance(value, "pandas", "Series") or is_instance(value, "pandas", "DataFrame")
    if is_labelled and value.size <= _MOST_ITEMS and all(axis.is_unique for axis in value.axes):
        return dict(value.to_dict())
    return None


def _parts_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    fields = _fields_of(value)
    if fields is not None:
        return list(fields.items()) if len(fields) <= _MOST_ITEMS else None
    if hasattr(value, "shape") and hasattr(value, "tolist"):
        if math.prod(value.shape) > _MOST_ITEMS:
            return None
        value = _unmasked(value).tolist()
    if isinstance(value, (list, tuple)) and _count(value) <= _MOST_ITEMS:
        return enumerate(value)
    return None


def _count(value: Any) -> int:
    """Counts the numbers in nested lists and arrays, as far as that matters for the limit."""
    if not isinstance(value, (list, tuple)):
        shape = getattr(value, "shape", ())
        return math.prod(shape) if isinstance(shape, tuple) else 1
    if len(value) > _MOST_ITEMS:
        return len(value)
    return sum(map(_count, value))


def _as_name(key: Any) -> str:
    key = getattr(key, "value", key)  # of an enum, such as MONAI's keys
    return ".".join(map(str, key)) if isinstance(key, tuple) else str(key)


def _describe(value: Any) -> str:
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple):
        return f"the {type(value).__name__} of shape {tuple(shape)}"
    return f"the {type(value).__name__} {reprlib.repr(value)}"
