"""Imports a task's libraries ahead of the user's code, and notices when that was not the same as after it."""

from __future__ import annotations

import builtins
import contextlib
import gc
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import PathFinder
from typing import Any

from foldrunner.worker.variables import filters


def preload(libraries: Sequence[str], has_time: Callable[[], bool]) -> str | None:
    """Gives the reason if this process is now unfit to run the task."""
    gc.disable()  # collections during large imports are slow and find next to nothing
    try:
        for name in libraries:
            importlib.import_module(name)
        if "torch" in sys.modules and has_time():
            name = "torch._dynamo"  # the first optimizer imports it, which takes as long as a small trial
            importlib.import_module(name)
    except Exception as error:
        return f"importing {name} ahead of it raised {type(error).__name__}"
    finally:
        gc.freeze()  # later collections skip these objects, and a fork need not copy their pages
        gc.enable()
    return None


def has_started_cuda() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized())


@contextlib.contextmanager
def loading_user_code(preloaded: Sequence[str], start_over: Callable[[str], object]) -> Iterator[None]:
    """Calls `start_over` if the code sets up a library that it has yet to import, but that is loaded already."""
    early = {name.partition(".")[0] for name in preloaded}
    unimported, path_before, usual_import = set(early), list(sys.path), builtins.__import__

    def noting_import(name: str, *arguments: Any, **keywords: Any) -> Any:
        unimported.discard(name.partition(".")[0])
        return usual_import(name, *arguments, **keywords)

    def before_change(name: str, value: str | None) -> str | None:
        if name == "MASTER_PORT":  # a fixed one at the top of a script would be every trial's
            return os.environ.get(name, value)
        if unimported and os.environ.get(name) != value:
            start_over(f"it sets {name} before it imports {min(unimported)}")
        return value

    filters().append(before_change)
    if early:
        builtins.__import__ = noting_import
    try:
        yield
    finally:
        filters().remove(before_change)
        if builtins.__import__ is noting_import:
            builtins.__import__ = usual_import
    added = [entry for entry in sys.path if entry not in path_before and sys.path.index(entry) < len(path_before)]
    for name in early if added else ():
        if (spec := PathFinder.find_spec(name, added)) and spec.origin not in (None, sys.modules[name].__file__):
            start_over(f"it puts another {name} on the import path")
