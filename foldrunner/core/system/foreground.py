"""Runs a program as a shell would: as a child, with the caller's terminal, its input and its Ctrl-C."""

from __future__ import annotations

import codecs
import contextlib
import io
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from foldrunner.core.system.ending import end_processes, own_descendants, remove_shared_tensors
from foldrunner.core.system.processes import Exit
from foldrunner.core.system.signals import signals_handled
from foldrunner.core.system.supervisor import adopt_orphans, die_with_parent, with_program_found


def run_in_foreground(argv: Sequence[str], cwd: str, env: Mapping[str, str], log: Path | None = None) -> int:
    """Runs a program, and returns its exit status. With a `log`, its output also goes there, through a pipe."""
    output, errors = (subprocess.PIPE, subprocess.STDOUT) if log else (None, None)
    with subprocess.Popen(argv, cwd=cwd, env=env, stdout=output, stderr=errors) as process:
        try:
            # Ctrl-C reaches the program too, which may go on after it, as pdb does. A notebook's does not reach it.
            ignored = [KeyboardInterrupt] if sys.stdin and sys.stdin.isatty() else []
            while True:
                with contextlib.suppress(*ignored):
                    if log and isinstance(process.stdout, io.BufferedReader):
                        _copy(process.stdout, log)
                    return process.wait()
        finally:
            process.terminate()


def _copy(output: io.BufferedReader, log: Path) -> None:
    """Copies output to the log and the terminal as it comes, since a prompt ends in no newline."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with open(log, "ab", buffering=0) as file:
        while chunk := output.read1():
            file.write(chunk)
            print(decoder.decode(chunk), end="", flush=True)


@contextlib.contextmanager
def run_if_killed(argv: Sequence[str]) -> Iterator[None]:
    """Has a program run if this process dies within the block. Enter it before a `ForegroundTree` is made.

    A shell waits for that on a pipe. It is an orphan in a session of its own, so it counts for no tree's memory, and no
    signal to the job reaches it.
    """
    if sys.platform == "win32":
        yield
        return
    theirs, ours = os.pipe()
    script = 'exec 3<&0; (read -r _ <&3 || exec "$@") >/dev/null 2>&1 &'
    with open(theirs, "rb") as waiting, open(ours, "wb", buffering=0) as all_clear:
        subprocess.run(["/bin/sh", "-c", script, "sh", *argv], stdin=waiting, start_new_session=True, check=True)
        try:
            yield
        finally:
            all_clear.write(b"\n")


_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_FROM_THE_KEYBOARD = ("SIGINT", "SIGQUIT")


class ForegroundTree:
    """The command and all that it starts. To the watch threads it is like a `ProcessTree`."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str]) -> None:
        self.root = os.getpid()
        self.exit: Exit | None = None
        self._started: dict[int, float] = {}
        self._is_stopped = False
        # Without a terminal it gets a group of its own, so that a signal to our group reaches it once, through us.
        self._has_own_group = sys.platform != "win32" and _terminals_group() is None
        adopt_orphans()
        try:
            self._child = subprocess.Popen(
                with_program_found(argv, os.getcwd(), env),
                env=env,
                close_fds=False,  # such as those of `<(...)`; Python's own are not inherited anyway
                start_new_session=self._has_own_group,
                preexec_fn=die_with_parent if sys.platform == "linux" else None,
            )
        except OSError as error:
            error.filename = argv[0]  # Windows does not name it
            raise

    def remember(self, pids: set[int]) -> None:
        for pid in pids - self._started.keys():
            with contextlib.suppress(psutil.Error):
                self._started[pid] = psutil.Process(pid).create_time()

    def stop(self, *, at_once: bool = False) -> None:
        self._is_stopped = True
        if at_once:
            self._child.kill()
        else:
            self._child.terminate()

    def wait(self, seconds: float) -> Exit | None:
        """Returns how the command ended, or `None` while it runs. What it leaves behind is ended only after a stop."""
        self._reap_orphans()
        try:
            returncode = self._child.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        self.exit = Exit(returncode)
        if self._is_stopped:
            end_processes(own_descendants)
            self._reap_orphans()
            remove_shared_tensors(self._started)
        return self.exit

    def _reap_orphans(self) -> None:
        """Reaps the orphans that this process has adopted so that their memory still counts."""
        if sys.platform != "linux":
            return
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if ended.si_pid == self._child.pid:
                    return
                os.waitpid(ended.si_pid, 0)

    def taking_our_signals(self) -> contextlib.AbstractContextManager[None]:
        """Passes this process's signals on to the command, which decides what they mean."""
        return signals_handled(_PASSED_ON, self._pass_on)

    def _pass_on(self, number: int, _: object) -> None:
        if sys.platform == "win32" or self._child.returncode is not None:
            return
        with contextlib.suppress(ProcessLookupError):
            if self._has_own_group:
                os.killpg(self._child.pid, number)
            elif signal.Signals(number).name not in _FROM_THE_KEYBOARD or _terminals_group() != os.getpgrp():
                os.kill(self._child.pid, number)


def _terminals_group() -> int | None:
    """Returns the process group that Ctrl-C reaches, or `None` without a terminal."""
    if sys.platform == "win32":
        return None
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno())
    except OSError:
        return None
