"""Imports a task's libraries ahead of the user's code, and notices when that was not the same as after it."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.machinery import PathFinder

from foldrunner.worker.hooks.first_imports import noting_first_imports

_PORT = "MASTER_PORT"
# In modules: torch and scikit-learn bring more than the first, and NumPy and pandas together fewer.
_SLOW_IMPORT, _LARGE_LIBRARY = 600, 100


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


def large_libraries_besides(known: Collection[str]) -> list[str]:
    """Those loaded that have no module among the `known`, if together they take long to import."""
    if len(sys.modules) - len(known) < _SLOW_IMPORT:  # spares a short trial the count
        return []
    passed_over = {name.partition(".")[0] for name in known} | sys.stdlib_module_names
    sizes = Counter(name.partition(".")[0] for name in list(sys.modules))
    late = {library: size for library, size in sizes.items() if library not in passed_over}
    if sum(late.values()) < _SLOW_IMPORT:
        return []
    return sorted(library for library, size in late.items() if size >= _LARGE_LIBRARY)


@contextlib.contextmanager
def loading_user_code(preloaded: Sequence[str], start_over: Callable[[str], object]) -> Iterator[None]:
    """Calls `start_over` if the code sets up a library that it has yet to import, but that is loaded already."""
    early = {name.partition(".")[0] for name in preloaded}
    path_before, variables_before = list(sys.path), dict(os.environ)

    def check_variables(library: str) -> None:
        for name in sorted({*variables_before, *os.environ} - {_PORT}):
            if os.environ.get(name) != variables_before.get(name):
                start_over(f"it sets {name} before it imports {library}")

    with noting_first_imports(early, check_variables):
        yield
    if _PORT in variables_before:  # a fixed one at the top of a script would be every trial's
        os.environ[_PORT] = variables_before[_PORT]
    added = [entry for entry in sys.path if entry not in path_before and sys.path.index(entry) < len(path_before)]
    for name in early if added else ():
        if (spec := PathFinder.find_spec(name, added)) and spec.origin not in (None, sys.modules[name].__file__):
            start_over(f"it puts another {name} on the import path")
