"""What counts as a metric."""

from __future__ import annotations

import numbers
import reprlib
from collections.abc import Mapping
from typing import Any

from foldrunner.errors import FoldrunnerError
from foldrunner.store.records import MAX_METRIC_BYTES

_BYTES_PER_NUMBER = 24


class MetricError(FoldrunnerError, TypeError):
    """A task gave something that is not a metric."""


def as_number(value: Any) -> float | None:
    """Python, NumPy and torch scalars. A tensor is copied out, so that its graph is not kept alive."""
    if not isinstance(value, numbers.Real) and hasattr(value, "item"):
        try:
            value = value.item()
        except (ValueError, RuntimeError, TypeError):
            return None
    return float(value) if isinstance(value, numbers.Real) else None


def as_metrics(values: Mapping[Any, Any]) -> dict[str, float]:
    metrics = {}
    size = 0
    for name, value in values.items():
        if not isinstance(name, str):
            raise MetricError(f"A metric's name must be text, not {name!r}.")
        size += len(name) + _BYTES_PER_NUMBER
        if size > MAX_METRIC_BYTES:
            raise MetricError(f"{len(values):,} metrics take over 1 MiB. Save bulk results as files in trial.dir.")
        number = as_number(value)
        if number is None:
            raise MetricError(f"The metric {name!r} must be one number, not {_describe(value)}.")
        metrics[name] = number
    return metrics


def returned_metrics(value: Any, reported: Mapping[str, float]) -> dict[str, float]:
    if value is None:
        return as_metrics(reported)
    if isinstance(value, Mapping):
        return as_metrics(value)
    number = as_number(value)
    if number is None:
        raise MetricError(
            f"The task returned {_describe(value)}. Return a number, a mapping of names to numbers, or None."
        )
    return {"score": number}


def _describe(value: Any) -> str:
    shape = getattr(value, "shape", None)
    detail = f"of shape {tuple(shape)}" if isinstance(shape, tuple) else reprlib.repr(value)
    return f"the {type(value).__name__} {detail}"
