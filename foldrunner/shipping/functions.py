"""Tells which functions have run in this process, and which names their code may use."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from types import CodeType

_TOOL = 4  # one of the monitoring ids that Python assigns to no kind of tool
_started: set[int] = set()


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def words_in(code: CodeType) -> list[str]:
    """Returns the names, attributes and keys that the code may use."""
    return [*code.co_names, *(text for text in code.co_consts if isinstance(text, str) and text.isidentifier())]


def _bytes_of(code: CodeType, start: int = 0, length: int = CodeType.__basicsize__) -> bytes:
    import ctypes  # late, as only a process that runs the project's code needs it

    return ctypes.string_at(id(code) + start, length)


@functools.cache
def _counter() -> tuple[int, bytes]:
    """Returns the place and first value of a code object's call counter: the byte that counts a probe's calls."""
    probe = eval(compile("lambda: None", "<probe>", "eval"), {})
    seen = []
    for _ in range(3):
        seen.append(_bytes_of(probe.__code__))
        probe()
    (place,) = (at for at, (a, b, c) in enumerate(zip(*seen, strict=True)) if b == a + 1 and c == a + 2)
    # Python 3.10 counts in a whole int, and 3.11 in a short.
    return place, seen[0][place : place + 2]


if sys.version_info >= (3, 12):

    def _note_start(code: CodeType, offset: int) -> object:
        _started.add(id(code))
        return sys.monitoring.DISABLE

    def watch(code: CodeType) -> None:
        """Prepares `has_run` for code that has not run yet and is kept alive. Raises where nothing can be told."""
        if sys.monitoring.get_tool(_TOOL) != "foldrunner":
            sys.monitoring.use_tool_id(_TOOL, "foldrunner")
            sys.monitoring.register_callback(_TOOL, sys.monitoring.events.PY_START, _note_start)
        sys.monitoring.set_local_events(_TOOL, code, sys.monitoring.events.PY_START)

    def has_run(code: CodeType) -> bool:
        return id(code) in _started

else:

    def watch(code: CodeType) -> None:
        """Prepares `has_run` for code that has not run yet and is kept alive. Raises where nothing can be told."""
        if sys.implementation.name != "cpython":
            raise NotImplementedError
        _counter()

    def has_run(code: CodeType) -> bool:
        place, first = _counter()
        return _bytes_of(code, place, len(first)) != first


def may_run_unseen() -> bool:
    """Tells whether a compiler is at work, which runs its own translation of a function."""
    compiled = getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0)
    scripted = getattr(sys.modules.get("torch.jit._state"), "_jit_caching_layer", ())
    is_scripted = any(not str(function.__module__).startswith(("torch", "monai")) for function in scripted)
    return bool(compiled or is_scripted or "numba" in sys.modules)
