"""Tells the user's own files from installed ones, since only the former count as a task's code."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import site
import sys
import sysconfig
from pathlib import Path

_INSTALLED = re.compile(r"([\\/](site|dist)-packages|\.dist-info|\.egg-info|\.egg)[\\/]")


@functools.cache
def installed_folders() -> tuple[str, ...]:
    roots = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts")]
    roots += [os.path.join(site.getuserbase(), "bin"), str(Path(__file__).parents[2])]
    if sys.platform == "win32":
        roots += [os.path.join(sys.base_prefix, "DLLs"), os.environ.get("SYSTEMROOT", "C:\\Windows")]
    folders = map(os.path.normcase, {*map(os.path.abspath, roots), *map(os.path.realpath, roots)})
    return tuple(os.path.join(folder, "") for folder in folders)  # with a closing separator, to match whole names


@functools.cache
def _installed_on(import_path: tuple[str, ...]) -> tuple[str, ...]:
    """Returns what an installer has put in plain folders, as `pip install --target` and a cluster's modules do."""
    found: set[str] = set()
    for folder in map(os.path.abspath, import_path):
        if _INSTALLED.search(folder + os.sep) or not os.path.isdir(folder):
            continue
        # The egg-info of a project in development has no version in its name.
        for listed in (*Path(folder).glob("*-*.dist-info/RECORD"), *Path(folder).glob("*-*.egg-info/top_level.txt")):
            with contextlib.suppress(OSError):
                names = set(re.findall(rb"^[^/,\r\n]+", listed.read_bytes(), re.MULTILINE))
                found.update(os.path.join(folder, os.fsdecode(name), "") for name in names)
    return tuple(map(os.path.normcase, found))


def is_installed(path: str) -> bool:
    if _INSTALLED.search(path):
        return True
    folders = installed_folders() + _installed_on(tuple(map(str, sys.path)))
    return os.path.normcase(os.path.abspath(path) + os.sep).startswith(folders)


def is_users(file: object) -> bool:
    """Tells whether code is the user's own, given its file. That of a notebook or of `python -c` has none on disk."""
    return isinstance(file, str) and not file.startswith("<frozen") and not is_installed(file)


def is_project_file(path: str | None) -> bool:
    return path is not None and not is_installed(path) and os.path.isfile(path)


def project_root(start: str) -> str:
    """Returns the folder that moves as one: the repository that holds `start`, or else `start` itself."""
    for folder in (Path(start), *Path(start).parents):
        if folder == Path(os.path.expanduser("~")):  # a repository there is one of dotfiles
            break
        if any(os.path.exists(folder / mark) for mark in (".git", "pyproject.toml", "setup.py")):
            return str(folder)
    return start


def path_from(root: str, path: str) -> str:
    """Returns the way from a folder to a file, or the file's whole path if that is on another drive."""
    try:
        return os.path.relpath(path, root)
    except ValueError:
        return path


def stamp(path: str) -> tuple[int, int] | None:
    """Returns a file's time and size, which change whenever the file does, or `None` if there is no such file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
