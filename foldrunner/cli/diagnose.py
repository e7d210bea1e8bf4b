"""Runs `foldrunner diagnose`: watches one unmodified command as if it were a trial, and says what its memory did.

The command belongs to no run. It leases no card and leaves no folder, and keeps the caller's environment, threads and
seeds.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import typer

from foldrunner.core.options.checks import spell
from foldrunner.core.options.safe_text import printable
from foldrunner.core.options.units import parse_size
from foldrunner.core.scheduler.attempt import Usage
from foldrunner.core.scheduler.gpu_pool import CardUse
from foldrunner.core.scheduler.gpu_watch import GpuWatch
from foldrunner.core.scheduler.launch import memory_limits, with_startup_hooks
from foldrunner.core.scheduler.watch import HostWatch, Watch
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.events import may_have_ended_by_an_error
from foldrunner.core.store.records import ATTEMPT_VARIABLE, DIAGNOSE_VARIABLE, Status
from foldrunner.core.system import as_exit_status
from foldrunner.core.system.ending import end_survivors
from foldrunner.core.system.foreground import ForegroundTree, run_if_killed
from foldrunner.core.system.host_memory import kills_by_the_system
from foldrunner.core.system.nvml import Driver, open_driver
from foldrunner.errors import ArgumentError, GpuError
from foldrunner.memory import WATCHER
from foldrunner.memory.diagnosis.verdict import Diagnosis
from foldrunner.memory.recorder import Recorder

_ROUND_SECONDS = 0.1
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126  # as a shell exits


@dataclass(frozen=True)
class _Outcome:
    returncode: int
    diagnosis: Diagnosis
    why_stopped: str | None


@dataclass
class _Command:
    """Offers the scheduler's watches what they ask of a running attempt."""

    folder: AttemptFolder
    tree: ForegroundTree
    recorder: Recorder
    grant: CardUse | None
    name: str = "the command"
    is_prepare: bool = False
    usage: Usage = field(default_factory=Usage)
    stopped: tuple[Status, str] | None = None
    kills_before: int = field(default_factory=kills_by_the_system)
    began: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    def stop(self, status: Status, reason: str) -> None:
        self.stopped = self.stopped or (status, reason)
        self.tree.stop(at_once=True)

    def status(self, returncode: int) -> Status:
        if self.stopped:
            return self.stopped[0]
        if returncode == 0:
            return "done"
        if kills_by_the_system() > self.kills_before and returncode in (-9, 128 + 9):
            return "ram_oom"
        if status := self.recorder.error_that_ended_it():
            return status
        # A script may catch the error and exit, as Hydra does.
        return "gpu_oom" if may_have_ended_by_an_error(self.folder.accounts()) else "error"


def run_and_diagnose(argv: list[str], memory: str | None, gpu_memory: str | None) -> None:
    limit = None if memory is None else parse_size(memory, "memory")
    budget = None if gpu_memory is None else parse_size(gpu_memory, "gpu_memory")
    if not argv[0]:
        raise ArgumentError("The command is empty. Write it as in: foldrunner diagnose -- python train.py")
    try:
        outcome = _watch_command(argv, limit, budget)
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
    raise typer.Exit(as_exit_status(outcome.returncode))


def _tell(message: str) -> None:
    """Prints to standard error, since standard output is the command's alone."""
    print(f"foldrunner: {printable(message)}", file=sys.stderr, flush=True)


def _watch_command(argv: Sequence[str], memory: int | None, gpu_memory: int | None) -> _Outcome:
    """Runs the command to its end, and tells of a leak once it is certain. Raises `OSError` if it cannot start."""
    told: set[str] = set()

    def notify(topic: str, message: str) -> None:
        if topic not in told:
            told.add(topic)
            _tell(message)

    with contextlib.ExitStack() as stack:
        path = stack.enter_context(tempfile.TemporaryDirectory(prefix="foldrunner-", ignore_cleanup_errors=True))
        stack.enter_context(run_if_killed([sys.executable, "-m", __name__, path]))
        driver = _driver(stack, gpu_memory)
        command = _start(argv, AttemptFolder(Path(path)), driver, memory, gpu_memory if driver.cards else None)
        stack.enter_context(command.tree.taking_our_signals())
        watches: list[Watch] = [HostWatch(lambda: [command], notify, memory, timeout=None)]
        if driver.cards:
            watches.append(GpuWatch(lambda: [command], notify, driver))
        returncode = _follow(command, watches, notify)
        diagnosis = command.recorder.finish(command.status(returncode))
        return _Outcome(returncode, diagnosis, command.stopped[1] if command.stopped else None)


def _driver(stack: contextlib.ExitStack, gpu_memory: int | None) -> Driver:
    try:
        driver = stack.enter_context(open_driver())
    except GpuError:  # the command may not need it
        driver = Driver()
        driver.why_no_cards = "the NVIDIA driver does not work; see `foldrunner doctor`"
    if gpu_memory and not driver.cards:
        _tell(f"{spell('gpu_memory')} is not enforced: {driver.why_no_cards}.")
    return driver


def _start(
    argv: Sequence[str], folder: AttemptFolder, driver: Driver, memory: int | None, gpu_memory: int | None
) -> _Command:
    limits = memory_limits(driver.cards, gpu_memory, memory)
    environment = with_startup_hooks(os.environ, WATCHER)
    environment.pop(ATTEMPT_VARIABLE, None)
    environment[DIAGNOSE_VARIABLE] = str(folder.path)
    cards = None
    if driver.cards:
        folder.update_control(cards=[card.uuid for card in driver.cards], cap=limits.allocator_cap)
        cards = CardUse(driver.cards, gpu_memory, {card.uuid: driver.read(card) for card in driver.cards})
    recorder = Recorder(folder, limits, time.time(), is_trial=False)
    return _Command(folder, ForegroundTree(argv, environment), recorder, cards)


def _follow(command: _Command, watches: Sequence[Watch], notify: Callable[[str, str], None]) -> int:
    with contextlib.ExitStack() as stack:
        for watch in watches:
            stack.enter_context(watch)
        while (ended := command.tree.wait(_ROUND_SECONDS)) is None:
            for watch in watches:
                if watch.error:  # the training is worth more than the watching
                    notify("watch", f"its memory is no longer read from outside, nor limited: {watch.error!r}")
            command.recorder.follow()
            diagnosis = command.recorder.diagnosis
            if diagnosis and diagnosis.verdict == "leak":
                notify("leak", str(diagnosis))
    return ended.returncode or 0


if __name__ == "__main__":  # `diagnose` was killed, and has left the command's processes and this folder
    end_survivors([Path(sys.argv[1], "log")], DIAGNOSE_VARIABLE)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
