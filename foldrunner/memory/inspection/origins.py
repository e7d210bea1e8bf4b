"""Finds the line of the user's code at which a kept object was made.

`tracemalloc` does not see a tensor's storage, but it sees the Python object, on whichever device the storage is. It
slows Python code down, so it runs only for a moment, once a holder is known.
"""

from __future__ import annotations

import ctypes
import dis
import itertools
import sys
import time
import tracemalloc
from collections.abc import Sequence
from types import FrameType
from typing import Any

from foldrunner.core.trial.variables import Place, is_users, short_path

_HAS_MANAGED_DICT = 1 << 4


def line_that_made(value: Any) -> str | None:
    for file, line in _frames_that_made(value):
        if is_users(file) and not file.startswith("<"):
            return f"{short_path(file)}:{line}"
    return None


def _frames_that_made(value: Any) -> Sequence[tuple[str, int]]:
    """Returns the file and line of each frame that made the value, from the innermost out."""
    if sys.version_info[:2] == (3, 11) and type(value).__flags__ & _HAS_MANAGED_DICT:
        # Such an object, a tensor among them, begins four words before its id. Python 3.11 looks for it at two.
        look_up = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_uint, ctypes.c_size_t)
        traceback_at = look_up(("_PyTraceMalloc_GetTraceback", ctypes.pythonapi))
        return traceback_at(0, id(value) - 4 * ctypes.sizeof(ctypes.c_void_p)) or ()
    return [(frame.filename, frame.lineno) for frame in reversed(tracemalloc.get_object_traceback(value) or ())]


class Tracing:
    """Runs `tracemalloc` until `stop`. If the task traces by itself, that tracing is used, and left as it is."""

    def __init__(self, depth: int, most_seconds: float) -> None:
        self._ends = time.monotonic() + most_seconds
        self._is_ours = not tracemalloc.is_tracing()
        if self._is_ours:
            tracemalloc.start(depth)

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self._ends

    def stop(self) -> None:
        if self._is_ours:
            tracemalloc.stop()


def line_that_adds_to(place: Place, frames: Sequence[FrameType]) -> str | None:
    """Returns the line that adds to a variable, if its function has exactly one.

    This serves when tracing finds nothing: `total += loss` makes no new object, and a list may grow only once an epoch.
    """
    name, lines = place.path[-1].lstrip(".") if place.path else None, set()
    for frame in frames:
        code = frame.f_code
        if code.co_filename != place.file or code.co_name != (place.function or code.co_name):
            continue
        starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
        is_in_place = False
        for earlier, instruction in itertools.pairwise(dis.get_instructions(code)):
            line = starts.get(instruction.offset) or line
            if instruction.opname.startswith("STORE_"):
                if is_in_place and instruction.argval == name:
                    lines.add(line)
                is_in_place = False
            elif instruction.opname == "INPLACE_ADD" or instruction.argrepr == "+=":
                is_in_place = True
            elif instruction.argval in ("append", "extend") and earlier.argval == name:
                lines.add(line)
    return f"{short_path(place.file)}:{lines.pop()}" if len(lines) == 1 else None
