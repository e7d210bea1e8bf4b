"""Tells the user's own files from installed ones, since only the former count as a task's code."""

from __future__ import annotations

import functools
import os
import re
import site
import sysconfig

_INSTALLED = re.compile(r"[\\/](site|dist)-packages[\\/]")


@functools.cache
def installed_folders() -> tuple[str, ...]:
    roots = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts")]
    roots += [os.path.join(site.getuserbase(), "bin"), os.path.dirname(os.path.dirname(__file__))]
    folders = {*map(os.path.abspath, roots), *map(os.path.realpath, roots)}
    return tuple(os.path.join(folder, "") for folder in folders)  # with a closing separator, to match whole names


def is_project_file(path: str | None) -> bool:
    if not path or _INSTALLED.search(path):
        return False
    return not os.path.abspath(path).startswith(installed_folders()) and os.path.isfile(path)


def stamp(path: str) -> tuple[int, int] | None:
    """Changes whenever the file does."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
