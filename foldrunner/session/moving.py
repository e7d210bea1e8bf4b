"""Finds a stored task's project again from its run folder, after the two were moved or copied together."""

from __future__ import annotations

import mmap
import os
import sys
from dataclasses import replace
from pathlib import Path

from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import Manifest, TaskSpec
from foldrunner.errors import FolderError


class Move:
    """The change of place that took a run folder from `then` to `now`."""

    def __init__(self, then: Path, now: Path) -> None:
        while then.name == now.name and then.name:
            then, now = then.parent, now.parent
        self.then, self._now = then, now

    def of(self, path: str) -> str:
        """Returns where a file or folder is now, if it came along."""
        if not Path(path).is_relative_to(self.then):
            return path
        moved = self._now / Path(path).relative_to(self.then)
        return str(moved) if moved.exists() else path

    def of_task(self, task: TaskSpec) -> TaskSpec:
        return replace(
            task,
            cwd=self.of(task.cwd),
            python=self.of(task.python),
            import_path=[self.of(folder) for folder in task.import_path],
            argv=[self.of(word) for word in task.argv],
            script={self.of(file): digest for file, digest in task.script.items()},
        )


def in_its_present_place(folder: RunFolder, manifest: Manifest, remedy: str) -> Manifest:
    """Returns the plan with the paths that its project has now. Raises if its trials could not run from there."""
    move = Move(Path(manifest.run_path or folder.path), folder.path)
    code = [*manifest.task.script, *(part.path for part in folder.code(manifest.code).values() if part.path)]
    if any(move.of(path) != path for path in code) or not os.path.exists(manifest.task.cwd):
        if _holds_paths_in(move.then, folder, manifest):
            raise FolderError(
                f"The project has moved, and the stored task or data names files in {move.then}. {remedy}"
            )
        prepare = manifest.prepare and move.of_task(manifest.prepare)
        manifest = replace(manifest, task=move.of_task(manifest.task), prepare=prepare, run_path=str(folder.path))
    if not os.path.exists(manifest.task.cwd):
        raise FolderError(f"The run used {manifest.task.cwd}, which is not there now. {remedy}")
    if not os.path.exists(manifest.task.python):
        prepare = manifest.prepare and replace(manifest.prepare, python=sys.executable)
        manifest = replace(manifest, task=replace(manifest.task, python=sys.executable), prepare=prepare)
    return manifest


def _holds_paths_in(place: Path, folder: RunFolder, manifest: Manifest) -> bool:
    if manifest.task.holds_paths:
        return True
    if manifest.data is None or not folder.payload_file(manifest.data.payload).exists():
        return False
    with (
        open(folder.payload_file(manifest.data.payload), "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        return content.find(os.fsencode(os.path.join(place, ""))) >= 0
