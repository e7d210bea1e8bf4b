"""`diagnose`: one unmodified command, and then what its memory did."""

from __future__ import annotations

import sys

import typer

from foldrunner.core.options.safe_text import printable
from foldrunner.core.options.units import parse_size
from foldrunner.errors import ArgumentError
from foldrunner.memory.lone_command import watch_command

_NOT_FOUND, _NOT_EXECUTABLE, _BY_SIGNAL = 127, 126, 128  # as a shell exits


def run_and_diagnose(argv: list[str], memory: str | None, gpu_memory: str | None) -> None:
    limit = None if memory is None else parse_size(memory, "memory")
    budget = None if gpu_memory is None else parse_size(gpu_memory, "gpu_memory")
    if not argv[0]:
        raise ArgumentError("The command is empty. Write it as in: foldrunner diagnose -- python train.py")
    try:
        outcome = watch_command(argv, limit, budget, _tell)
    except OSError as error:
        if error.filename != argv[0]:
            raise
        hint = f" Did you mean: python {' '.join(argv)}" if argv[0].endswith(".py") else ""
        _tell(f"{argv[0]} could not be started: {error.strerror}.{hint}")
        raise typer.Exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE) from None
    if outcome.why_stopped:
        _tell(f"the command was stopped: {outcome.why_stopped}.")
    elif outcome.returncode > 0 and outcome.diagnosis.verdict == "unknown":
        _tell(f"the command failed with status {outcome.returncode}, before its memory could be judged.")
    print(f"\n{printable(str(outcome.diagnosis))}", file=sys.stderr)
    raise typer.Exit(outcome.returncode if outcome.returncode >= 0 else _BY_SIGNAL - outcome.returncode)


def _tell(message: str) -> None:
    """Standard output is the command's alone."""
    print(f"foldrunner: {printable(message)}", file=sys.stderr, flush=True)
