"""Holds the main thread still between two of its instructions, while another thread looks at its objects.

Left running, it could fill the memory before the look is over, and an object that it drops would outlive that moment.
A signal would interrupt its system calls, so the interpreter's queue of pending calls is used instead.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import threading
from collections.abc import Iterator

_MOST_SECONDS = 10.0  # in case the look needs a lock that the main thread holds
_queued: list[object] = []  # the interpreter's queue holds no reference, and may get to a call much later


@contextlib.contextmanager
def main_thread_paused() -> Iterator[None]:
    """If it is inside native code, it stops as it comes back."""
    gate = threading.Lock()
    with gate:
        # A pending call is a C function of one pointer that returns 0: here, the truth of an object that waits for
        # the gate and is false. It is made of built-ins, as `torch.compile` would take up a frame of Python code.
        waits = filter(callable, itertools.starmap(gate.acquire, [(True, _MOST_SECONDS)]))
        waiter = type("Waiter", (), {"__bool__": staticmethod(functools.partial(any, waits))})()
        _queued.append(waiter)
        ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(waiter))
        yield
