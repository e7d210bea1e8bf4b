"""Tells when the user's code imports a library that is loaded already. No import finder hears of that."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any


@contextlib.contextmanager
def noting_first_imports(libraries: Iterable[str], on_import: Callable[[str], object]) -> Iterator[None]:
    """Calls `on_import` once per library: before its first import statement, or else at the end of the block."""
    awaited, plain_import = set(libraries), builtins.__import__

    def unhook() -> None:
        if builtins.__import__ is noting_import:
            builtins.__import__ = plain_import

    def noting_import(*arguments: Any, **keywords: Any) -> Any:
        name = arguments[0] if arguments else None
        library = name.partition(".")[0] if isinstance(name, str) else None
        if library in awaited:
            awaited.remove(library)
            on_import(library)
            if not awaited:
                unhook()
        return plain_import(*arguments, **keywords)

    if awaited:
        builtins.__import__ = noting_import
    try:
        yield
    finally:
        unhook()
        left_over = sorted(awaited)
        awaited.clear()
        for library in left_over:
            on_import(library)
