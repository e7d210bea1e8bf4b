"""Starts one of our modules in a new interpreter, from this copy of foldrunner, which need not be installed there."""

from __future__ import annotations

import sys
from pathlib import Path

_PACKAGE_PARENT = str(Path(__file__).parents[3])


def python_running(module: str, python: str = sys.executable) -> list[str]:
    """Returns a command that calls `main()` of one of our modules, with nothing of the user's on the import path."""
    code = (
        f"import sys; sys.path.insert(0, {_PACKAGE_PARENT!r}); import foldrunner; "
        f"sys.path[:] = [p for p in sys.path[1:] if p]; from {module} import main; main()"
    )
    return [python, "-c", code]
