"""Writes a report, a table or splits where the user asks, but never over a run's plan."""

from __future__ import annotations

import os
from pathlib import Path

from foldrunner.core.store.files import publishing
from foldrunner.core.store.folder import RunFolder
from foldrunner.errors import FolderError


def write_text(path: str | os.PathLike[str], text: str) -> Path:
    """Writes a file atomically, also when a run's end and `foldrunner report` write it at once."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    try:
        if target.exists() and not target.is_file():
            raise FolderError(f"{path} is {'a folder' if target.is_dir() else 'not a file'}. Name the file to write.")
        if target == RunFolder(target.parent).manifest_file:
            raise FolderError(f"{path} is the name of the plan, which belongs to the run. Name another file.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with publishing(target, durable=False, shared=True) as file:
            file.write(text.encode(errors="backslashreplace"))
    except OSError as error:
        raise FolderError(f"Cannot write {path}: {error.strerror}.") from None
    return target
