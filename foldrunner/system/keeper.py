"""A small process between the parent and an attempt, which sees to it that the whole tree ends.

On Linux it adopts orphans, so nothing escapes by `setsid` or a double fork. It outlives a killed parent
just long enough to clean up.

Standard input: a line of JSON with the order, then `KILL` to end the tree at once, or end of file to ask
first. Standard output: a line of JSON with how the child ended. Standard error is the attempt's log.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from typing import Any

KILL = b"k"
_GRACE_SECONDS = 1.5
_CONFIRM_SECONDS = 30.0  # a process stuck in the kernel does not die even of SIGKILL
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class _Keeper:
    def __init__(self, order: dict[str, Any]) -> None:
        self.order = order
        self.wake = threading.Event()
        self.asked_to_stop = False
        self.kill_now = False
        self.known: set[Any] = set()
        self.returncode: int | None = None
        self.childless = threading.Event()

    def run(self) -> dict[str, Any]:
        # A plain handler, unlike "ignore", is not inherited by the child.
        signal.signal(signal.SIGTERM, self._on_signal)
        try:
            self.child = self._start()
        except OSError as error:
            return {"error": f"{error.filename or self.order['argv'][0]}: {error.strerror}"}
        for watch in (self._listen, self._reap):
            threading.Thread(target=watch, daemon=True).start()
        while not self.wake.wait(0.25) and not self.asked_to_stop and os.getppid() == self.order["parent"]:
            if sys.platform != "linux":
                self._living()  # orphans are not adopted here, so note them while they are still in the tree

        # A task may catch SIGTERM and return half-trained numbers. Those are no result.
        interrupted = self.returncode is None and not os.path.exists(self.order["result"])
        self._end_tree()
        if interrupted:
            with contextlib.suppress(OSError):
                os.unlink(self.order["result"])
        return {"returncode": self.returncode, "interrupted": interrupted}

    def _on_signal(self, *_: object) -> None:
        self.asked_to_stop = True

    def _start(self) -> subprocess.Popen[bytes]:
        die_with_keeper = None
        if sys.platform == "linux":
            import ctypes

            prctl = ctypes.CDLL(None).prctl
            prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

            def die_with_keeper() -> None:
                prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)

        return subprocess.Popen(
            self.order["argv"],
            cwd=self.order["cwd"],
            env=self.order["env"],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            start_new_session=True,  # `kill 0` in a shell script must not reach the keeper
            preexec_fn=die_with_keeper,
        )

    def _listen(self) -> None:
        self.kill_now = os.read(0, 1) == KILL
        self.wake.set()

    def _reap(self) -> None:
        if sys.platform == "linux":
            with contextlib.suppress(ChildProcessError):
                while True:
                    pid, status = os.wait()
                    if pid == self.child.pid:
                        self.returncode = self.child.returncode = os.waitstatus_to_exitcode(status)
                        self.wake.set()
            self.childless.set()
        else:
            self.returncode = self.child.wait()
            self.wake.set()

    def _living(self) -> list[Any]:
        import psutil

        from foldrunner.system.processes import is_alive

        self.known = set(filter(is_alive, self.known.union(psutil.Process().children(recursive=True))))
        return list(self.known)

    def _end_tree(self) -> None:
        if self.returncode is not None and self.childless.wait(0.02):
            return
        if self.kill_now and self.returncode is None and sys.platform != "win32":
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.child.pid, signal.SIGKILL)  # before the slower search for strays
        if not self.kill_now:
            self._signal_all("terminate")
            self._wait_for_end(_GRACE_SECONDS)
        deadline = time.monotonic() + _CONFIRM_SECONDS
        while time.monotonic() < deadline:
            self._signal_all("kill")
            if self._wait_for_end(0.05):
                return

    def _signal_all(self, method: str) -> None:
        import psutil

        for process in self._living():
            with contextlib.suppress(psutil.Error):
                getattr(process, method)()

    def _wait_for_end(self, seconds: float) -> bool:
        if sys.platform == "linux":
            return self.childless.wait(seconds)
        import psutil

        return not psutil.wait_procs(self._living(), seconds)[1]


def main() -> None:
    line = b""
    while not line.endswith(b"\n"):
        if not (chunk := os.read(0, 65536)):
            return
        line += chunk
        if line.endswith(b"\n" + KILL):  # stopped before it began
            return
    outcome = _Keeper(json.loads(line)).run()
    with contextlib.suppress(OSError):
        os.write(1, json.dumps(outcome).encode())
    os._exit(0)
