"""Builds the command line of one attempt, and follows the command's output."""

from __future__ import annotations

import os
import re

from foldrunner.commands.command import substitute
from foldrunner.commands.metrics import CommandCurves, command_result
from foldrunner.core.scheduler.recovery import Job
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import Manifest, Result
from foldrunner.core.system.project import stamp
from foldrunner.core.trial.set_trial import read_members
from foldrunner.shipping.snapshot_file import Snapshot

_SHELL = re.compile(r"(.*/)?(ba|da|z)?sh")
_OWN_PATH = re.compile(r"\$\{BASH_SOURCE(\[0\])?\}|\$BASH_SOURCE\b")
_LONGEST_ARGUMENT = 120_000  # Linux allows 128 KiB


class RunningCommand:
    """One attempt of a command, as the scheduler sees it."""

    def __init__(self, folder: RunFolder, manifest: Manifest, job: Job, attempt: AttemptFolder) -> None:
        self.argv = command_line(folder, manifest, job)
        if manifest.snapshot:
            snapshot = Snapshot(folder.payload_file(manifest.snapshot))
            self.argv = _with_stored_script(self.argv, manifest.task.cwd, snapshot, attempt)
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
    if split.stage == "test":  # the parameters and the folder are the trained trial's
        values |= read_members(folder.trial(job.trial.id)).placeholders() | job.overrides
    return substitute(manifest.task.argv, values)


def _with_stored_script(argv: list[str], cwd: str, snapshot: Snapshot, attempt: AttemptFolder) -> list[str]:
    """Makes a shell run its script as it was when the run started.

    An edited script is passed as text, with its own path as `$0`. Python scripts are served by `shipping` instead.
    """
    shell, given = (argv[:1], argv[1:]) if _SHELL.fullmatch(argv[0]) and len(argv) > 1 else ([], argv)
    path = os.path.normpath(os.path.join(cwd, given[0]))
    at_call = snapshot.stamp(path) or ()
    if not at_call:
        return argv
    journal = attempt.journal()
    if at_call == stamp(path):
        journal.add_once("passed", path, *at_call)
        return argv
    text = os.fsdecode(snapshot.content(path) or b"")
    if not shell and text.startswith("#!"):
        shell = text.partition("\n")[0][2:].split()
    if not any(map(_SHELL.fullmatch, shell)) or len(text) > _LONGEST_ARGUMENT:
        return argv
    journal.add_once("served", path)
    return [*shell, "-c", _OWN_PATH.sub("${0}", text), *given]
