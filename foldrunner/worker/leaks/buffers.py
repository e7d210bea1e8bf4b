"""The memory behind a tensor or an array. torch and NumPy are looked up, not imported: a task may use neither."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from foldrunner.store.timeline import MemoryKind

HOST_DEVICES = ("cpu", "meta")


class Buffer(NamedTuple):
    owner: Any  # lives exactly as long as the memory does
    address: int
    size: int
    memory: MemoryKind


def is_tensor(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ()))


def is_array(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("numpy"), "ndarray", ()))


def buffer_of(value: Any) -> Buffer | None:
    """A view counts as all that it keeps alive."""
    if is_tensor(value):
        storage = value.untyped_storage()
        size = 0 if storage.device.type == "meta" else storage.nbytes()
        return Buffer(storage, storage.data_ptr(), size, "host" if storage.device.type in HOST_DEVICES else "GPU")
    if not is_array(value):
        return None
    while is_array(value.base):
        value = value.base
    if is_tensor(value.base):
        return buffer_of(value.base)
    is_mapped_file = type(value.base).__name__ == "mmap"
    return Buffer(value, id(value), 0 if is_mapped_file else value.nbytes, "host")
