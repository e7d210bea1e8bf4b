"""Keeps a script from reading, as a loaded call's file, one that has been changed or deleted since the call wrote it.

Most such files are logs and scratch files, which nothing reads again. So a file counts only once it is seen to be
read after its call. That is noted beside the call, which from then on runs again if the file is not as it left it.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import linecache
import os
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from foldrunner.core.store import files
from foldrunner.core.store.folder import content_name
from foldrunner.core.system.project import is_users, stamp
from foldrunner.errors import FolderError


class Left(NamedTuple):
    """A file that a call wrote."""

    name: str  # in the call's record
    stamp: tuple[int, int] | None  # as the call ended or was loaded; with another, it is someone else's file
    is_intact: bool
    is_appended: bool
    readers: tuple[Path, ...]  # the call's note of where its files are read, and those of earlier calls that appended


_watched: dict[str, Left] = {}  # by path; an intact file only until it is read


def watch(left: Mapping[str, Left]) -> None:
    if left:
        _listen()
    for path, file in left.items():
        unread = _watched.get(path)
        if unread and unread.is_appended and file.is_appended:  # its reader needs the lines of each
            file = file._replace(is_intact=file.is_intact and unread.is_intact, readers=file.readers + unread.readers)
        elif unread and unread.is_intact:  # such as that of the last call, until the loop was made longer
            _note(unread, None)
        _watched[path] = file


def spoiled() -> dict[str, Left]:
    """Returns the files that a further call must not read."""
    return {path: left for path, left in _watched.copy().items() if not left.is_intact}


def is_read(left: Left, sources: Collection[str]) -> bool:
    """Tells whether a line has read the file after its call, and is still in its module or the script's `sources`."""
    reader = files.read_json_if_sound(left.readers[0]).get(left.name)
    if reader is None:
        return False
    file, digest = reader
    lines = [*linecache.getlines(file), *(line for source in sources for line in source.splitlines()), ""]
    return digest in map(_digest, lines)


def _digest(line: str) -> str:
    """Stands for a line of the user's, which may hold a secret."""
    return content_name(line.strip().encode(errors="replace"))


@functools.cache
def _listen() -> None:
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "os.rename") or not isinstance(arguments[0], (str, bytes, os.PathLike)):
        return
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC):
        return
    try:
        path = os.path.abspath(os.fsdecode(arguments[0]))
    except OSError:  # the working directory is gone
        return
    left = _watched.get(path)
    if left is None or stamp(path) != left.stamp or (reader := _reader()) is None:
        return
    _note(left, reader)
    if left.is_intact:
        _watched.pop(path, None)
        return
    way_on = "Run the script again, and the call will run and write it anew"
    if left.stamp is None:  # the reader may be ready for that
        raise FileNotFoundError(errno.ENOENT, f"A call that was loaded wrote this file, which is gone. {way_on}", path)
    raise FolderError(f"{path} has changed since a call that was loaded wrote it. {way_on}.")


def _note(left: Left, reader: list[str] | None) -> None:
    for note in left.readers:
        readers = files.read_json_if_sound(note)
        if readers.get(left.name) != reader:
            with contextlib.suppress(OSError):
                files.publish_json(note, readers | {left.name: reader}, durable=False)


def _reader() -> list[str] | None:
    """Returns the file and the digest of the user's line that is reading, or `None` if foldrunner itself is."""
    frame: FrameType | None = sys._getframe(2)
    while frame:
        file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        if module.startswith("foldrunner."):
            if module != "foldrunner.shipping.native_files":  # that one speaks for a library
                return None
        elif is_users(file):
            return [file, _digest(linecache.getline(file, frame.f_lineno))]
        frame = frame.f_back
    return ["", _digest("")]  # a thread that a library runs for the user
