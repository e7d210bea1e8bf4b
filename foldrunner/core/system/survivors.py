"""Finds what is left of attempts whose parent and supervisor were both killed, by marks that the processes carry."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

import psutil

from foldrunner.core.system.ending import end_processes


def end_survivors(logs: Collection[Path], variable: str) -> None:
    """Ends the processes that write to one of these logs, or whose `variable` names its folder.

    Neither mark alone is enough. A shell may redirect the output, and the environment that the system shows of a
    fork is that of its fork server.
    """
    wanted = {os.path.realpath(place) for log in logs for place in (log, log.parent)}
    this_process = psutil.Process()
    spared = {this_process, *this_process.parents()}
    found: set[psutil.Process] = set()

    def find() -> set[psutil.Process]:
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if process not in spared and wanted & _marks_of(process, variable):
                    found.update([process, *process.children(recursive=True)])
        return found

    if find():
        end_processes(find)


def _marks_of(process: psutil.Process, variable: str) -> set[str]:
    marks = set()
    if folder := process.environ().get(variable):
        marks.add(os.path.realpath(folder))
    for stream in (1, 2):
        with contextlib.suppress(OSError):
            marks.add(os.readlink(f"/proc/{process.pid}/fd/{stream}"))
    return marks
