"""Ends a set of processes so that their shared memory goes with them.

Libraries start helpers that empty /dev/shm once their clients are gone, so those helpers are ended last.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

import psutil

_CLEANING_SECONDS = 4.0  # torch's manager waits 2 s for a new client before it cleans up
_CONFIRM_SECONDS = 30.0  # a process stuck in the kernel does not die even of SIGKILL


def is_alive(process: psutil.Process) -> bool:
    try:
        # A process whose first thread has ended reads as a zombie while its other threads run.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False


def own_descendants() -> list[psutil.Process]:
    """Returns the processes below this one, which has called `adopt_orphans`."""
    if sys.platform == "win32":
        from foldrunner.core.system.windows import job_members

        found = []
        for pid in job_members(os.getpid()):
            with contextlib.suppress(psutil.Error):
                found.append(psutil.Process(pid))
        return found
    return list(psutil.Process().children(recursive=True))


def _is_cleaner(process: psutil.Process) -> bool:
    """Tells whether this is a helper of torch, multiprocessing or joblib that empties /dev/shm at its end."""
    try:
        words = process.cmdline()
    except psutil.Error:
        return False
    if words and words[0].endswith("torch_shm_manager"):
        return True
    return any(".resource_tracker import main" in word for word in words)


def end_processes(find: Callable[[], Iterable[psutil.Process]], grace: float = 0) -> None:
    """Ends processes.

    `find` is asked again and again, as they may start others. SIGTERM comes `grace` seconds before SIGKILL.
    """

    def living() -> list[psutil.Process]:
        return list(filter(is_alive, find()))

    def workers() -> list[psutil.Process]:
        return [process for process in living() if not _is_cleaner(process)]

    if grace:
        _apply_to_each(workers(), psutil.Process.terminate)
        _until_gone(workers, grace)
    _until_gone(workers, _CONFIRM_SECONDS, psutil.Process.kill)
    _until_gone(living, _CLEANING_SECONDS, psutil.Process.resume)
    _until_gone(living, 1, psutil.Process.kill)


def _until_gone(
    find: Callable[[], list[psutil.Process]], seconds: float, action: Callable[[psutil.Process], None] | None = None
) -> None:
    deadline = time.monotonic() + seconds
    while (processes := find()) and time.monotonic() < deadline:
        if action:
            _apply_to_each(processes, action)
        time.sleep(0.02)


def _apply_to_each(processes: Iterable[psutil.Process], action: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            action(process)  # psutil checks that the pid has not been recycled


def remove_shared_tensors(started: Mapping[int, float]) -> None:
    """Removes the shared tensors of ended processes, given by pid with their start times.

    A signal to a whole job also ends torch's own cleaner.
    """
    for path in Path("/dev/shm").glob("torch_*"):
        maker = path.name.split("_")[1]
        if maker.isdecimal() and int(maker) in started and not psutil.pid_exists(int(maker)):
            with contextlib.suppress(OSError):
                if path.stat().st_mtime > started[int(maker)] - 1:  # else it is of an earlier owner of that pid
                    path.unlink()


def end_survivors(logs: Collection[Path], variable: str) -> None:
    """Ends the processes that write to one of these logs, or whose `variable` names its folder.

    They are left of attempts whose parent and supervisor were both killed. Neither mark alone is enough: a shell
    may redirect the output, and the environment that the system shows of a fork is that of its fork server.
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
