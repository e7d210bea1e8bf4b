"""The only code that knows the GPU driver or the operating system.

The small differences between systems stand here, one to a function, so that they cost a trial no further module.
"""

from __future__ import annotations

import contextlib
import io
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import NoReturn, ParamSpec, TypeVar

# Holds the supervisor's pid, by which a command's own process knows itself from those below it.
SUPERVISOR_VARIABLE = "FOLDRUNNER_SUPERVISOR"
NO_CARDS = "-1" if sys.platform == "win32" else ""  # as CUDA_VISIBLE_DEVICES; Windows takes an empty one for unset
CAN_FORK = sys.platform == "linux"  # macOS has the call, but its libraries do not survive it
_PATIENCE_SECONDS = 10.0

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def retry_if_in_use(
    action: Callable[_Arguments, _Result], *given: _Arguments.args, **named: _Arguments.kwargs
) -> _Result:
    """Calls a function that opens, replaces, moves or deletes a file, and tries again while the file is in use.

    Windows refuses to change a file that a virus scanner or `status` has open, and to open one that is being replaced.
    """
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return action(*given, **named)
        except PermissionError:
            if sys.platform != "win32" or time.monotonic() > deadline:
                raise
        time.sleep(0.02)


def open_to_append(path: str | os.PathLike[str], mode: int = 0o666) -> int:
    """Returns a descriptor whose every write lands at the file's end, whoever else writes there."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, mode)
    if sys.platform == "win32":
        from foldrunner.core.system.windows import only_appending

        descriptor = only_appending(descriptor)
    return descriptor


def keep_appending(stream: int, path: os.PathLike[str]) -> None:
    """Has an inherited stream stay at the end of its file, to which the parent is about to add as well.

    On Windows a log starts as a plain file, since Git's bash cannot write to one that only appends.
    """
    if sys.platform == "win32":
        os.dup2(open_to_append(path), stream)


def write_in_utf8(logs: Iterable[os.PathLike[str]]) -> None:
    """Has the standard streams write UTF-8 if they lead to one of these files, and not the system's code page."""
    streams = [one for one in (sys.stdout, sys.stderr) if isinstance(one, io.TextIOWrapper) and one.encoding != "utf-8"]
    for log in logs if streams else ():
        for stream in streams:
            with contextlib.suppress(OSError, ValueError):
                if os.path.samestat(os.fstat(stream.fileno()), os.stat(log)):
                    stream.reconfigure(encoding="utf-8", errors=stream.errors)


def link(source: os.PathLike[str], place: os.PathLike[str]) -> None:
    """Makes a file readable at another place, without a copy if possible."""
    if sys.platform != "win32":
        os.symlink(source, place)
        return
    import shutil

    try:
        os.link(source, place)  # a symbolic link takes a privilege
    except OSError:  # another drive
        shutil.copy(source, place)


def exec_program(argv: list[str]) -> NoReturn:
    """Goes on as another program. Windows cannot replace a process, so there this one waits for it."""
    if sys.platform != "win32":
        os.execv(argv[0], argv)
    import subprocess

    os._exit(as_exit_status(subprocess.call(argv)))


def as_exit_status(returncode: int) -> int:
    """Returns the status with which to pass on a child's, as a shell would."""
    if sys.platform == "win32":
        return returncode - 2**32 if returncode >= 2**31 else returncode  # Python takes it as a signed number
    return 128 - returncode if returncode < 0 else returncode


def variable_name(name: str) -> str:
    """Returns a variable's name as `os.environ` lists it. Windows ignores its case."""
    return name.upper() if sys.platform == "win32" else name


def quoted(word: object) -> str:
    """Returns a path or an argument as the user would type it in this system's shell."""
    import shlex

    text = str(word)
    if sys.platform == "win32":
        plain = text.replace("\\", "/").replace("~", "-")
        return text if shlex.quote(plain) == plain else f'"{text}"'
    return shlex.quote(text)
