"""Starts one of our modules in a new interpreter, from this copy of foldrunner, which need not be installed there."""

from __future__ import annotations

import importlib
import os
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


def run_module(module: str, scratch: str, env: dict[str, str], output: Path) -> int:
    """Runs `main()` of one of our modules to its end, without input, and returns the exit status.

    Its argument is the folder `scratch`. If the caller is killed meanwhile, the process removes that folder and ends.
    """
    import subprocess  # late, as a trial that starts over has no use for it

    command = [*python_running(__name__), module, scratch]
    env = env | {"PYTHONIOENCODING": "utf-8"}  # else a code page may lack what a console would show
    reading, writing = os.pipe()  # nothing is written: its end tells that the caller is gone
    # The output is no pipe, which a process that the module starts would hold open.
    with open(reading, "rb") as lifeline, open(writing, "wb"), open(output, "wb") as file:
        return subprocess.call(command, stdin=lifeline, stdout=file, stderr=file, env=env)


def main() -> None:
    """Runs the module, as the process that `run_module` starts."""
    import shutil
    import threading

    module, lifeline = sys.argv.pop(1), os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)

    def end_with_the_caller(scratch: str) -> None:
        os.read(lifeline, 1)
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(1)

    if sys.platform != "win32":  # there, a read that waits on a pipe can block the loading of libraries
        threading.Thread(target=end_with_the_caller, args=(sys.argv[1],), daemon=True).start()
    importlib.import_module(module).main()
