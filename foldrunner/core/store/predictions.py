"""Writes and reads a trial's predictions: one line of JSON, then the bytes of its arrays. Nothing is unpickled."""

from __future__ import annotations

import contextlib
import gc
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from foldrunner.core.store import files
from foldrunner.core.store.attempts import DAMAGE, TrialFolder
from foldrunner.core.store.records import FORMAT
from foldrunner.errors import FolderError


@dataclass(frozen=True)
class RawArray:
    """Numbers in row-major order. `dtype` is as NumPy writes it, such as `<f4`."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes | memoryview


def write_predictions(folder: TrialFolder, indices: Sequence[int], values: Sequence[Any]) -> None:
    """Stores a value per case. Values are made of `None`, numbers, text, lists, dicts and `RawArray`s."""
    work_prefix = f"{folder.work}{os.sep}"
    arrays: list[RawArray] = []

    def encode(value: Any) -> Any:
        """Turns a value into JSON in which every object is a tag, so that no dict of the user's can pass for one."""
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if isinstance(value, str) and value.startswith(work_prefix):
            return {"file": value.removeprefix(work_prefix)}  # so that the run folder can move
        if isinstance(value, RawArray):
            arrays.append(value)
            return {"array": len(arrays) - 1}
        if isinstance(value, dict):
            return {"pairs": [[key, encode(item)] for key, item in value.items()]}
        return [encode(item) for item in value] if isinstance(value, list) else value

    encoded = [encode(value) for value in values]
    layout = [[array.dtype, array.shape, len(array.data)] for array in arrays]
    with files.publishing(folder.predictions_file) as file:
        file.write(files.to_json({"format": FORMAT, "indices": indices, "values": encoded, "arrays": layout}))
        file.writelines(array.data for array in arrays)


def read_predictions(
    folder: TrialFolder, make_array: Callable[[RawArray], Any], most_array_bytes: float = math.inf
) -> tuple[list[int], list[Any]] | None:
    """Returns the cases' indices and values, or `None` if the trial saved none.

    An array of over `most_array_bytes` is read as `None`.
    """
    path = folder.predictions_file
    arrays: list[Any] = []

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return [decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "pairs" in value:
            return {key: decode(item) for key, item in value["pairs"]}
        if "float" in value:
            return float(value["float"])
        if "file" in value:
            return f"{folder.work}{os.sep}{value['file']}"
        return arrays[value["array"]]

    try:
        with open(path, "rb") as file, _without_collections():
            stored = json.loads(file.readline())
            if stored["format"] > FORMAT:
                raise FolderError(f"{path} has format {stored['format']}. Upgrade foldrunner to read it.")
            for dtype, shape, size in stored["arrays"]:
                if size > most_array_bytes:
                    file.seek(size, os.SEEK_CUR)
                    arrays.append(None)
                else:
                    arrays.append(make_array(RawArray(dtype, tuple(shape), file.read(size))))
            if len(stored["indices"]) != len(stored["values"]):
                raise ValueError("its cases and values differ in number")
            return list(map(int, stored["indices"])), decode(stored["values"])
    except FileNotFoundError:
        return None
    except OSError as error:
        raise FolderError(f"Cannot read {path}: {error.strerror}.") from None
    except (*DAMAGE, IndexError, RecursionError) as error:
        raise FolderError(f"{path} is damaged ({type(error).__name__}: {error}). Rerun that trial.") from None


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Pauses the garbage collector, which would double the time of parsing millions of containers."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
