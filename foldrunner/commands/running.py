"""One attempt of a command: the words that start it, and the reading of its output."""

from __future__ import annotations

from foldrunner.commands.command import substitute
from foldrunner.commands.curves import CommandCurves
from foldrunner.commands.metrics import command_result
from foldrunner.commands.stored_scripts import with_stored_script
from foldrunner.core.scheduler.recovery import Job
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import Manifest, Result
from foldrunner.shipping.snapshot_file import Snapshot


class RunningCommand:
    def __init__(self, folder: RunFolder, manifest: Manifest, job: Job, attempt: AttemptFolder) -> None:
        self.argv = command_line(folder, manifest, job)
        if manifest.snapshot:
            snapshot = Snapshot(folder.payload_file(manifest.snapshot))
            self.argv = with_stored_script(self.argv, manifest.task.cwd, snapshot, attempt)
        self._attempt, self._patterns = attempt, manifest.task.patterns
        self._curves = CommandCurves(attempt, self._patterns)

    def follow(self) -> None:
        if self._patterns:
            self._curves.follow()

    def finish(self) -> None:
        if self._patterns:
            self._curves.finish()

    def result(self) -> Result:
        return command_result(self._attempt, self._patterns)


def command_line(folder: RunFolder, manifest: Manifest, job: Job) -> list[str]:
    split, data = job.trial.split, manifest.data
    values = {
        **job.params,
        "fold": split.fold,
        "repeat": split.repeat,
        "seed": split.seed,
        "dir": folder.trial(job.trial.id).work,
    }
    if data and data.case_format:
        values |= {side: folder.cases_file(split, side, data.case_format) for side in ("train", "val")}
    return substitute(manifest.task.argv, values)
