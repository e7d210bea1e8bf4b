"""Runs `prepare`, and stores what it returns for the trials."""

from __future__ import annotations

import io
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from foldrunner.core.store import files, mapped
from foldrunner.errors import TaskError
from foldrunner.shipping import load


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (type, types.FunctionType)) and value.__module__ == "__main__":
            name = value.__qualname__
            if name in load.replayed_names and getattr(sys.modules["__main__"], name, None) is value:
                return NotImplemented  # by name: each trial has the script's own
        reduced = mapped.reduce_for_mapping(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


def run_prepare(prepare: Callable[[Any], Any], data: Any, path: Path) -> None:
    value = prepare(data)
    buffers, pickled = mapped.Buffers(), io.BytesIO()
    try:
        _Pickler(pickled, protocol=5, buffer_callback=buffers.take).dump(value)
    except Exception as error:
        raise TaskError(f"What prepare returned cannot be stored for the trials: {error}.") from None
    with files.publishing(path, private=True) as file:
        file.writelines(buffers.after(pickled.getvalue()))
