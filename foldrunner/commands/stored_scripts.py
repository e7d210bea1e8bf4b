"""Starts a command's shell script as it was at the call. Python scripts see to that in `shipping/serving.py`."""

from __future__ import annotations

import os
import re

from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.system.project import stamp
from foldrunner.shipping.snapshot_file import Snapshot
from foldrunner.shipping.usage_files import Journal

_SHELL = re.compile(r"(.*/)?(ba|da|z)?sh")
_OWN_PATH = re.compile(r"\$\{BASH_SOURCE(\[0\])?\}|\$BASH_SOURCE\b")
_LONGEST_ARGUMENT = 120_000  # Linux allows 128 KiB


def with_stored_script(argv: list[str], cwd: str, snapshot: Snapshot, attempt: AttemptFolder) -> list[str]:
    """An edited script is passed to its shell as text, with its own path as `$0`."""
    shell, given = (argv[:1], argv[1:]) if _SHELL.fullmatch(argv[0]) and len(argv) > 1 else ([], argv)
    path = os.path.normpath(os.path.join(cwd, given[0]))
    at_call = snapshot.stamp(path) or ()
    if not at_call:
        return argv
    journal = Journal(attempt)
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
