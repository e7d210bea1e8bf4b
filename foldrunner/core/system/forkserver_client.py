"""The parent's end of a fork server, which imports the libraries once so that short trials need not. Linux only."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from foldrunner.core.system.interpreter import python_running
from foldrunner.core.system.processes import ProcessTree, open_locked_log

_REPLY_SECONDS = 10.0


class ForkServer:
    def __init__(
        self, python: str, start: Mapping[str, Any], cwd: str, env: Mapping[str, str], on_ready: Callable[[], None]
    ) -> None:
        self.ready = False
        self.unsafe: str | None = None
        if sys.platform != "linux":
            self.unsafe = "forking is safe only on Linux"
            return
        self._requests, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [
                    *python_running("foldrunner.core.trial.forkserver", python),
                    json.dumps({**start, "socket": theirs.fileno(), "parent": os.getpid()}),
                ],
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        threading.Thread(target=self._await_imports, args=(on_ready,), daemon=True).start()

    if sys.platform == "linux":

        def _await_imports(self, on_ready: Callable[[], None]) -> None:
            try:
                self.unsafe = json.loads(self._requests.recv(65536))["unsafe"]
            except (OSError, ValueError):
                self.unsafe = "the process that imports the libraries ended early"
            self.ready = self.unsafe is None
            on_ready()

        def fork(
            self, env: Mapping[str, str], log: Path, result: Path, locks: Sequence[int], on_exit: Callable[[], None]
        ) -> ProcessTree | None:
            """Starts an attempt as a fork of the server, or returns `None` if the server has died."""
            order = json.dumps({"env": dict(env), "result": str(result), "parent": os.getpid()}).encode()
            (their_input, orders), (replies, their_output) = os.pipe(), os.pipe()
            with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
                ours.callback(os.close, orders)
                ours.callback(os.close, replies)
                theirs.callback(os.close, their_input)
                theirs.callback(os.close, their_output)
                output = theirs.enter_context(open_locked_log(log))
                try:
                    self._requests.settimeout(_REPLY_SECONDS)
                    socket.send_fds(self._requests, [order], [their_input, their_output, output.fileno(), *locks])
                    root = int(self._requests.recv(64))
                except (OSError, ValueError):
                    return None
                ours.pop_all()
            return ProcessTree(root, open(orders, "wb", 0), open(replies, "rb", 0), lambda: -9, on_exit)

        def close(self) -> None:
            self._process.kill()
            self._process.wait()
            self._requests.close()

    else:

        def fork(
            self, env: Mapping[str, str], log: Path, result: Path, locks: Sequence[int], on_exit: Callable[[], None]
        ) -> ProcessTree | None:
            return None

        def close(self) -> None:
            pass
