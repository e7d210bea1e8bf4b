"""Starting a process tree, knowing who is in it, and ending it.

Limits hold for a whole tree, as loader workers and a shell's children take memory too.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from foldrunner.core.system.ending import end_processes, is_alive, remove_shared_tensors
from foldrunner.core.system.interpreter import python_running
from foldrunner.core.system.supervisor import KILL


def process_name(pid: int) -> str | None:
    """Returns a process's name, or `None` if there is no such process here, as with another container's pid."""
    try:
        return psutil.Process(pid).name()
    except (psutil.Error, ValueError):
        return "" if psutil.pid_exists(pid) else None


_WINDOWS_ERRORS = range(0xC0000000, 0xD0000000)
_ABORTS = ("SIGABRT", "0xC0000409")
_CAUSES = {
    **dict.fromkeys(_ABORTS, "an abort in native code"),
    "SIGSEGV": "a segmentation fault in native code",
    "SIGBUS": "a bus error, often from full shared memory: see `foldrunner doctor`",
    "SIGKILL": "not by foldrunner",
    "0xC0000005": "an access violation in native code",
    "0xC00000FD": "a stack overflow",
    "0xC0000135": "a DLL was not found",
    "0xC0000374": "a corrupted heap in native code",
}


def _signal_or_error(returncode: int) -> str | None:
    if returncode in _WINDOWS_ERRORS:
        return f"0x{returncode:X}"
    if returncode < 0 and -returncode in list(signal.Signals):
        return signal.Signals(-returncode).name
    return None


def what_killed(returncode: int) -> str | None:
    """Names the signal, or the error of Windows, that has ended a process. Returns `None` if it exited by itself."""
    name = _signal_or_error(returncode)
    return f"{name} ({_CAUSES[name]})" if name in _CAUSES else name


def has_aborted(returncode: int) -> bool:
    return _signal_or_error(returncode) in _ABORTS


class ProcessTable:
    """Knows which process descends from which. A refresh reads only those that are new or newly orphaned."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}
        self._children: dict[int, list[int]] = {}

    def refresh(self) -> None:
        if sys.platform == "win32":  # where a job object knows
            return
        pids = set(psutil.pids())
        if pids == self._parents.keys():
            return
        gone = self._parents.keys() - pids
        self._parents = {pid: parent for pid, parent in self._parents.items() if pid in pids and parent not in gone}
        for pid in pids - self._parents.keys():
            with contextlib.suppress(psutil.Error):
                self._parents[pid] = psutil.Process(pid).ppid()
        self._children = defaultdict(list)
        for pid, parent in self._parents.items():
            self._children[parent].append(pid)

    def descendants(self, root: int) -> set[int]:
        """Returns the pids below a process that has called `adopt_orphans`."""
        if sys.platform == "win32":
            from foldrunner.core.system.windows import job_members

            return job_members(root)
        found: set[int] = set()
        queue = [root]
        while queue:
            fresh = set(self._children.get(queue.pop(), ())) - found
            found |= fresh
            queue.extend(fresh)
        return found


@dataclass(frozen=True)
class Exit:
    """How a process ended. `returncode` is `None` if it did not start (see `error`) or was never seen to end."""

    returncode: int | None = None
    interrupted: bool = False
    error: str | None = None


class ProcessTree:
    """A command and all that it starts, under a supervisor. Ends when this process does."""

    def __init__(
        self, root: int, orders: IO[bytes], replies: IO[bytes], reap: Callable[[], int], on_exit: Callable[[], None]
    ) -> None:
        self.root = root  # the supervisor
        self.exit: Exit | None = None
        self._orders = orders
        self._members: dict[int, psutil.Process] = {}
        self._started: dict[int, float] = {}  # when, of all members that there have been
        self._stopping = threading.Lock()
        self._waiter = threading.Thread(target=self._wait, args=(replies, reap, on_exit), daemon=True)
        self._waiter.start()

    def order(self, **order: object) -> None:
        self._send(json.dumps(order).encode() + b"\n")

    def begin(self, env: Mapping[str, str], result: Path) -> None:
        """Tells a process that was started early which attempt it is."""
        self.order(env=dict(env), result=str(result))

    def _send(self, message: bytes) -> None:
        with contextlib.suppress(OSError, ValueError):  # the supervisor has ended, or was told already
            while message:
                message = message[self._orders.write(message) :]

    def remember(self, pids: set[int]) -> None:
        """Notes the tree's present members, to be ended from here should the supervisor be killed."""
        if pids == self._members.keys():
            return
        members = {pid: process for pid, process in self._members.items() if pid in pids or is_alive(process)}
        for pid in set(pids) - members.keys():
            with contextlib.suppress(psutil.Error):
                members[pid] = psutil.Process(pid)
                self._started[pid] = members[pid].create_time()
        self._members = members

    def stop(self, *, at_once: bool = False) -> None:
        with self._stopping:
            if at_once:
                self._send(KILL)
            with contextlib.suppress(OSError):
                self._orders.close()

    def wait(self) -> None:
        self._waiter.join()

    def _wait(self, replies: IO[bytes], reap: Callable[[], int], on_exit: Callable[[], None]) -> None:
        with replies:
            reply = replies.read()
        returncode = reap()
        self.stop()
        if reply:
            ended = Exit(**json.loads(reply))
        else:  # the supervisor died without a word, and may have left its tree behind
            end_processes(lambda: self._members.values())
            ended = Exit(returncode or None, interrupted=not returncode)
        if ended.returncode != 0 or ended.interrupted:
            remove_shared_tensors(self._started)
        self.exit = ended
        on_exit()


def open_locked_log(log: Path) -> IO[bytes]:
    """Opens a log and locks it. The lock lasts while any process has this as its output, which another host can see."""
    output = open(log, "ab")  # noqa: SIM115
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return output


def _supervisors_options(locks: Sequence[int]) -> dict[str, Any]:
    """Returns how to start a supervisor so that Ctrl-C reaches the parent alone, which then stops trials in order."""
    if sys.platform != "win32":
        return {"start_new_session": True, "pass_fds": locks}
    return {
        "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
        # A venv's python.exe only starts the real one, whose pid names the job. So this does as that file would.
        "executable": vars(sys)["_base_executable"],
        "env": os.environ | {"__PYVENV_LAUNCHER__": sys.executable},
    }


def start_tree(
    argv: Sequence[str],
    cwd: str,
    env: Mapping[str, str],
    log: Path,
    result: Path | None,
    locks: Sequence[int],
    on_exit: Callable[[], None],
) -> ProcessTree:
    """Starts a command under a supervisor.

    Without a `result`, the process gets a pipe on which to wait for `begin`. `locks` last as long as the tree.
    """
    with open_locked_log(log) as output:
        supervisor = subprocess.Popen(
            python_running("foldrunner.core.system.supervisor"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            bufsize=0,
            **_supervisors_options(locks),
        )
    assert supervisor.stdin and supervisor.stdout
    tree = ProcessTree(supervisor.pid, supervisor.stdin, supervisor.stdout, supervisor.wait, on_exit)
    tree.order(argv=list(argv), cwd=cwd, env=dict(env), result=str(result) if result else None, parent=os.getpid())
    return tree


def may_be_newer_than_this_process(path: str) -> bool:
    """Tells whether a file has changed since about this process's start, which the system gives to a second or so."""
    status = os.stat(path)
    changed = max(status.st_mtime, status.st_ctime)  # on Windows, the second is when the file was made
    return changed > float(psutil.Process().create_time()) - 2


def variables_at_start() -> dict[str, str] | None:
    """Returns this process's environment as it started, or `None` where the system does not tell."""
    if sys.platform == "win32":  # psutil would read the present values. `os.environ` began as a copy of these
        return {name.upper(): value for name, value in sys.modules["nt"].environ.items()}
    try:
        return dict(psutil.Process().environ()) or None
    except (psutil.Error, OSError):
        return None
