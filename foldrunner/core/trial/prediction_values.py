"""What counts as a prediction. NumPy, torch and pandas are used only if the task has loaded them."""

from __future__ import annotations

import numbers
import os
import sys
from collections.abc import Iterable, Mapping, Set
from typing import Any

from foldrunner.core.options.checks import is_instance
from foldrunner.core.options.units import plural
from foldrunner.core.store.attempts import TrialFolder
from foldrunner.core.store.predictions import RawArray, write_predictions
from foldrunner.errors import FoldrunnerError


class PredictionError(FoldrunnerError, ValueError):
    """A task gave something that is not one prediction per validation case."""


def save_predictions(folder: TrialFolder, values: Any, val_indices: list[int] | None) -> None:
    if val_indices is None:
        raise PredictionError("This run has no data, so it has no cases to predict. Write files to trial.dir instead.")
    per_case = _per_case(values)
    if len(per_case) != len(val_indices):
        raise PredictionError(
            f"save_predictions() got {plural(len(per_case), 'value')} for "
            f"{plural(len(val_indices), 'validation case')}. Give one per case, in the order of trial.val. "
            "Join batches first, and neither shuffle nor drop the last batch."
        )
    write_predictions(folder, val_indices, [_storable(value) for value in per_case])


def _without_torch(value: Any) -> Any:
    if not is_instance(value, "torch", "Tensor"):
        return value
    tensor = value.detach().cpu()
    if "numpy" not in sys.modules:
        return tensor.tolist()
    try:
        return tensor.numpy()
    except TypeError:  # bfloat16 and other types that NumPy lacks
        return tensor.float().numpy()


def _per_case(values: Any) -> list[Any]:
    values = _without_torch(values)
    if is_instance(values, "pandas", "DataFrame"):
        return list(values.to_dict("records"))
    is_scalar = not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0
    if is_scalar or isinstance(values, (str, bytes, Mapping, Set)):
        raise PredictionError(
            f"save_predictions() takes one value per validation case, in order, not one {type(values).__name__}. "
            "Give a list, an array, a tensor or a DataFrame."
        )
    return list(values)


def _storable(value: Any) -> Any:
    value = _without_torch(value)
    if is_instance(value, "numpy", "ndarray") and value.ndim and value.dtype.kind in "biufc":
        return RawArray(value.dtype.str, value.shape, value.tobytes())
    if is_instance(value, "numpy", "ndarray") or is_instance(value, "numpy", "generic"):
        value = value.tolist()
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, os.PathLike):
        return os.path.abspath(os.fsdecode(value))
    if isinstance(value, (list, tuple)):
        return [_storable(item) for item in value]
    if isinstance(value, Mapping) or is_instance(value, "pandas", "Series"):
        return {_key(key): _storable(item) for key, item in value.items()}
    raise PredictionError(
        f"A prediction cannot be or hold a {type(value).__name__}. Use numbers, text, arrays, tensors, paths, "
        "and lists or dicts of them. Write anything else to a file in trial.dir, and give its path."
    )


def _key(key: Any) -> str | int:
    if isinstance(key, str):
        return key
    if isinstance(key, numbers.Integral):
        return int(key)
    raise PredictionError(f"The keys of a prediction must be text or whole numbers, not {key!r}.")
