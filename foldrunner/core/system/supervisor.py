"""A small process between the parent and an attempt, which sees to it that the whole tree ends.

On Linux it adopts orphans, so nothing escapes by `setsid` or a double fork, and on Windows it leads a job object. It
outlives a killed parent just long enough to clean up.

Standard input, in lines: the order as JSON; for a child that was started early, more JSON once it is to begin;
then `KILL` to end the tree at once, or end of file to ask first. Standard output: JSON with how the child
ended. Standard error is the attempt's log.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO, NoReturn

from foldrunner.core.system import SUPERVISOR_VARIABLE

if sys.platform == "win32":
    from foldrunner.core.system import windows

KILL = b"kill\n"
_GRACE_SECONDS = 1.5
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def die_with_parent() -> None:
    if _LIBC:
        _LIBC.prctl(_PR_SET_PDEATHSIG, 9, 0, 0, 0)


def adopt_orphans() -> None:
    """Keeps all that this process starts in its tree, also when a parent in between has ended."""
    if sys.platform == "win32":
        windows.lead_a_job()
    elif _LIBC:
        _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def with_program_found(argv: Sequence[str], cwd: str, env: Mapping[str, str]) -> list[str]:
    """Returns a command line that starts the program which a shell would.

    Windows itself would look beside this Python first, and so pass over that of an active venv.
    """
    if sys.platform != "win32":
        return list(argv)
    import shutil

    name = os.path.join(cwd, argv[0]) if os.path.dirname(argv[0]) else argv[0]
    found = shutil.which(name, path=os.pathsep.join([cwd, env.get("PATH", "")]))
    return [os.path.abspath(found) if found else argv[0], *argv[1:]]


def _hold_sigterm(held: bool) -> None:
    """Blocks SIGTERM while the child starts: a supervisor that died then would neither end the tree nor say why."""
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK if held else signal.SIG_UNBLOCK, [signal.SIGTERM])


def _begin_as_child() -> None:
    die_with_parent()
    _hold_sigterm(False)


class _Supervisor:
    def __init__(
        self, order: dict[str, Any], orders: BinaryIO, pid: int, child: subprocess.Popen[bytes] | None
    ) -> None:
        self.order = order
        self.orders = orders
        self.pid = pid
        self.child = child
        self.wake = threading.Event()
        self.asked_to_stop = False
        self.cut_short = False
        self.kill_now = False
        self.known: set[Any] = set()
        self.returncode: int | None = None
        self.childless = threading.Event()

    def run(self) -> NoReturn:
        signal.signal(signal.SIGTERM, self._on_signal)
        _hold_sigterm(False)
        for watch in (self._listen, self._reap):
            threading.Thread(target=watch, daemon=True).start()
        while not self.wake.wait(1.0 if _LIBC else 0.25) and not self.asked_to_stop and self._parent_lives():
            if sys.platform not in ("linux", "win32"):
                self._living()  # orphans are not adopted here, so note them while they are still in the tree

        # A task may catch SIGTERM and return half-trained numbers. Those are no result.
        result = self.order["result"] or ""
        interrupted = self.cut_short or (self.returncode is None and not os.path.exists(result))
        self._end_tree()
        if interrupted:
            with contextlib.suppress(OSError):
                os.unlink(result)
        _finish({"returncode": self.returncode, "interrupted": interrupted})

    def _on_signal(self, *_: object) -> None:
        """Notes a signal.

        Sent to a whole job, it has reached the child too, which may be gone before the loop wakes.
        """
        self.asked_to_stop = True
        if not os.path.exists(self.order["result"] or ""):
            self.cut_short = True

    def _parent_lives(self) -> bool:
        """Tells whether the parent lives. End of file tells sooner, unless a fork of the parent holds the pipe."""
        if sys.platform == "linux":
            return os.path.exists(f"/proc/{self.order['parent']}")
        return sys.platform == "win32" or bool(os.getppid() == self.order["parent"])

    def _listen(self) -> None:
        while (line := self.orders.readline()).startswith(b"{") and line.endswith(b"\n"):
            self.order |= json.loads(line)
            if self.child and self.child.stdin:
                with contextlib.suppress(OSError), self.child.stdin as begin:
                    begin.write(line)
        self.kill_now = line == KILL
        self.wake.set()

    def _reap(self) -> None:
        if sys.platform == "linux":
            with contextlib.suppress(ChildProcessError):
                while True:
                    pid, status = os.wait()
                    if pid == self.pid:
                        self.returncode = os.waitstatus_to_exitcode(status)
                        self.wake.set()
            self.childless.set()
        elif self.child:
            self.returncode = self.child.wait()
            self.wake.set()

    def _living(self) -> list[Any]:
        from foldrunner.core.system.ending import is_alive, own_descendants

        self.known = set(filter(is_alive, self.known.union(own_descendants())))
        return list(self.known)

    def _end_tree(self) -> None:
        if self.kill_now and self.returncode is None and sys.platform != "win32":
            with contextlib.suppress(ProcessLookupError):
                # Before the slower search. The others only stop, since one of them may have shared memory to remove.
                os.killpg(self.pid, signal.SIGSTOP)
                os.kill(self.pid, signal.SIGKILL)
        if (self.kill_now or self.returncode is not None) and self.childless.wait(0.02):
            return
        from foldrunner.core.system.ending import end_processes  # only now, as psutil takes time and memory

        end_processes(self._living, grace=0 if self.kill_now else _GRACE_SECONDS)
        if sys.platform == "linux":
            self.childless.wait(1)  # until the child's status has been read


def _finish(outcome: dict[str, Any]) -> NoReturn:
    with contextlib.suppress(OSError):
        os.write(1, json.dumps(outcome).encode())
    os._exit(0)


def main() -> None:
    orders = sys.stdin.buffer
    line = orders.readline()
    if not line.endswith(b"\n"):
        return
    order = json.loads(line)
    adopt_orphans()
    _hold_sigterm(True)
    try:
        child = subprocess.Popen(
            with_program_found(order["argv"], order["cwd"], order["env"]),
            cwd=order["cwd"],
            env=order["env"] | {SUPERVISOR_VARIABLE: str(os.getpid())},
            stdin=subprocess.DEVNULL if order["result"] else subprocess.PIPE,
            stdout=sys.stderr,
            start_new_session=True,  # `kill 0` in a shell script must not reach the supervisor
            preexec_fn=None if sys.platform == "win32" else _begin_as_child,
        )
    except OSError as error:
        _finish({"error": f"{error.filename or order['argv'][0]}: {error.strerror}"})
    _Supervisor(order, orders, child.pid, child).run()


def supervise_a_fork(order: dict[str, Any], fork: Callable[[], int]) -> None:
    """Makes this process the supervisor. It returns only in its child, which is set up as a spawned one is."""
    adopt_orphans()
    _hold_sigterm(True)
    if pid := fork():
        _Supervisor(order, open(0, "rb"), pid, None).run()  # noqa: SIM115
    if sys.platform != "win32":
        os.setsid()
    _begin_as_child()
    os.dup2(2, 1)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
