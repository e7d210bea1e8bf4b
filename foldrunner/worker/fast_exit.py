"""Ends the process as Python would, except that loaded libraries are not taken apart.

That step takes up to a second with torch, during which the card stands idle.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import os
import sys
import threading
import types
import weakref
from collections.abc import Iterable
from typing import NoReturn


def exit_quickly(status: int, user_modules: Iterable[str]) -> NoReturn:
    threading._shutdown()  # type: ignore[attr-defined]  # waits for threads that are not daemons
    _leave_operators_registered()
    atexit._run_exitfuncs()
    for name in ("__main__", *user_modules):
        _release_values(sys.modules.get(name))
    gc.collect()
    opened = [value for value in gc.get_objects() if issubclass(type(value), io.IOBase)]
    # A layer such as gzip writes its end only on closing, between the flush of the file above it and that below.
    layers = [file for file in opened if type(file).__module__ != "_io"]
    for method, files in (("flush", opened), ("close", layers), ("flush", [*opened, sys.stdout, sys.stderr])):
        for file in files:
            with contextlib.suppress(Exception):
                getattr(file, method)()
    ctypes.CDLL(None).fflush(None)
    os._exit(status)


def _leave_operators_registered() -> None:
    """torch takes its operators out of its dispatcher one by one at exit, which nothing outside the process sees."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        call = finalizer.peek()
        if call and getattr(call[1], "__module__", None) == "torch.library":
            finalizer.atexit = False


def _release_values(module: types.ModuleType | None) -> None:
    """Runs their finalizers. Imports and definitions stay, as those may need them."""
    names = getattr(module, "__dict__", {})
    for name, value in reversed(list(names.items())):
        if not name.startswith("__") and not isinstance(value, (types.ModuleType, type, types.FunctionType, str, int)):
            names[name] = None
