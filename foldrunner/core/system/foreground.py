"""Runs a program on the caller's terminal, so that a debugger in it can be typed to."""

from __future__ import annotations

import codecs
import contextlib
import io
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path


def run_in_foreground(argv: Sequence[str], cwd: str, env: Mapping[str, str], log: Path | None = None) -> int:
    """Runs a program, and returns its exit status. With a `log`, its output also goes there, through a pipe."""
    output, errors = (subprocess.PIPE, subprocess.STDOUT) if log else (None, None)
    with subprocess.Popen(argv, cwd=cwd, env=env, stdout=output, stderr=errors) as process:
        try:
            # Ctrl-C reaches the program too, which may go on after it, as pdb does. A notebook's does not reach it.
            while True:
                with contextlib.suppress(*([KeyboardInterrupt] if sys.stdin and sys.stdin.isatty() else [])):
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
