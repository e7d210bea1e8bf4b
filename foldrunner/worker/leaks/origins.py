"""The line of the user's code at which a kept object was made.

`tracemalloc` does not see a tensor's storage, but it sees the Python object, on whichever device the storage is. It
slows Python code down, so it runs only for a moment, once a holder is known.
"""

from __future__ import annotations

import dis
import time
import tracemalloc
from collections.abc import Sequence
from types import FrameType
from typing import Any

from foldrunner.worker.leaks.names import Place, is_users, short_path

_MOST_FRAMES = 48  # enough to get from inside a library back to the user's line
_MOST_SECONDS = 3.0


def are_noted() -> bool:
    return tracemalloc.is_tracing()


def line_that_made(value: Any) -> str | None:
    for frame in reversed(tracemalloc.get_object_traceback(value) or ()):
        if is_users(frame.filename) and not frame.filename.startswith("<"):
            return f"{short_path(frame.filename)}:{frame.lineno}"
    return None


class Tracing:
    """From now until `stop`. If the task traces by itself, that is used, and left as it is."""

    def __init__(self) -> None:
        self._ends = time.monotonic() + _MOST_SECONDS
        self._is_ours = not tracemalloc.is_tracing()
        if self._is_ours:
            tracemalloc.start(_MOST_FRAMES)

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self._ends

    def stop(self) -> None:
        if self._is_ours:
            tracemalloc.stop()


def line_that_adds_to(place: Place, frames: Sequence[FrameType]) -> str | None:
    """Of a running total, if one line alone adds to it: `total += loss` makes no new object that could be traced."""
    name, lines = place.path[-1].lstrip(".") if place.path else None, []
    for frame in frames:
        code = frame.f_code
        if code.co_filename != place.file or code.co_name != (place.function or code.co_name):
            continue
        starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
        is_in_place = False
        for instruction in dis.get_instructions(code):
            line = starts.get(instruction.offset) or line
            if instruction.opname.startswith("STORE_"):
                if is_in_place and instruction.argval == name:
                    lines.append(line)
                is_in_place = False
            elif instruction.opname == "INPLACE_ADD" or instruction.argrepr == "+=":
                is_in_place = True
    return f"{short_path(place.file)}:{lines[0]}" if len(set(lines)) == 1 else None
