"""Lists a run's external sets. Each is a run folder of its own, `sets/<name>/<version>`, whose trials only predict.

A set with other cases gets another version, so nothing is overwritten, and undoing an edit finds the old predictions.
"""

from __future__ import annotations

import contextlib
from dataclasses import asdict, dataclass
from typing import Any, Literal

from foldrunner.core.store import files
from foldrunner.core.store.folder import RunFolder
from foldrunner.errors import FolderError

Per = Literal["trial", "config"]
_SETS, _RECORD = "sets", "set.json"


@dataclass(frozen=True)
class SetInfo:
    """Says which version of a set counts, and how it is predicted."""

    name: str
    version: str
    per: Per
    position: int  # among the run's sets
    is_for_all: bool  # its latest call asked for every config

    def folder(self, run: RunFolder) -> RunFolder:
        return RunFolder(run.path / _SETS / self.name / self.version)


def write_set(run: RunFolder, info: SetInfo) -> None:
    path = run.path / _SETS / info.name / _RECORD
    try:
        files.publish_json(path, asdict(info))
    except OSError as error:
        raise FolderError(f"Cannot write {path}: {error.strerror}.") from None


def read_sets(run: RunFolder) -> list[SetInfo]:
    """Returns the sets in the order in which they were first given. A set is named as its folder is."""
    sets = []
    for path in (run.path / _SETS).glob(f"*/{_RECORD}"):
        stored: dict[str, Any] = {**files.read_json_if_sound(path), "name": path.parent.name}
        with contextlib.suppress(TypeError):  # a damaged record, which the next call writes anew
            info = SetInfo(**stored)
            if info.folder(run).has_manifest():
                sets.append(info)
    return sorted(sets, key=lambda info: (info.position, info.name))


def run_of(folder: RunFolder) -> RunFolder | None:
    """Returns the run of which this folder is a set, if it is one."""
    path = folder.path.parent
    if path.parent.name == _SETS and (path / _RECORD).exists():
        return RunFolder(path.parent.parent)
    return None
