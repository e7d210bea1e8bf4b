"""Sets up a Python process of a trial, whether it was spawned, forked, started by a command or by the task itself."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import os
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import TracebackType
from typing import Any, Protocol, cast

from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.records import (
    ATTEMPT_VARIABLE,
    DEBUGGER_VARIABLE,
    LEASE_VARIABLE,
    PARENT_CARDS_VARIABLE,
    WATCHER_VARIABLE,
    AttemptSpec,
    Status,
)
from foldrunner.core.system import NO_CARDS, SUPERVISOR_VARIABLE, variable_name, write_in_utf8
from foldrunner.core.trial.allocator import allocator, watched_folder
from foldrunner.core.trial.imports import find_by_name, watch_imports
from foldrunner.core.trial.ranks import own_rank

_SHELLS = ("sh", "bash", "dash", "zsh")


class Loader(Protocol):
    """The module that `AttemptSpec.loader` names. It brings the user's code into this process."""

    def load_task(self, folder: AttemptFolder, spec: AttemptSpec, around: AbstractContextManager[None]) -> Any:
        """Returns the task. The user's top level runs inside `around`."""

    def join_call_as_a_script(self, folder: AttemptFolder) -> None:
        """Ties a Python process that foldrunner did not start itself to the code of its call."""

    def run_prepare(self, prepare: Callable[[Any], Any], data: Any, path: Path) -> None:
        """Calls `prepare`, and stores its value for the trials."""


def loader_of(spec: AttemptSpec) -> Loader:
    return cast(Loader, importlib.import_module(spec.loader))


class Watcher:
    """Watches this process's memory from inside. This one does nothing, as in a process that nobody watches."""

    def __init__(self) -> None:
        self.peaks: dict[str, int] = {}
        self.on_each_tick: Callable[[], object] = lambda: None

    def note_report(self) -> dict[str, int]:
        """Counts a step, and returns the figures if they were read for it."""
        return {}

    def read(self) -> dict[str, int]:
        return {}

    def after_failure(self, error: BaseException, status: Status) -> None:
        """Is called when the task has raised an out-of-memory error, while its frames are still alive."""


_find_watcher: Callable[[], Watcher] = Watcher


def own_watcher() -> Watcher:
    return _find_watcher()


def _start_watcher() -> None:
    """Starts the watcher of memory.

    The function that the parent names returns another, as each fork of this process has a watcher of its own.
    """
    global _find_watcher
    if name := os.environ.get(WATCHER_VARIABLE):
        _find_watcher = find_by_name(name)()


def set_up_process(*, is_first: bool, seed: int | None = None) -> None:
    """Installs the hooks and sets the seeds.

    A task's process may come here twice: from `sitecustomize`, and then with its seed.

    Args:
        is_first: It is the attempt's own process, and not one that this has started.
        seed: `None` in a process that does not load the task.
    """
    folder = AttemptFolder(Path(os.environ[ATTEMPT_VARIABLE]))
    write_in_utf8(folder.path.glob("*.log"))
    watch_imports()
    _watch_for_sigterm(folder.path, is_first)
    leased = os.environ.get(LEASE_VARIABLE)
    if leased is not None:
        _pin_cards_once(folder.path, leased)
    allocator.install(has_cards=bool(leased))
    _start_watcher()
    if seed is not None:
        from foldrunner.core.trial.generators import seed_everything  # late, as it imports `random`

        seed_everything(seed)
    elif not own_rank().is_first:
        _write_to_own_log(folder, own_rank().number)


@functools.cache
def _pin_cards_once(attempt: Path, leased: str) -> None:
    pin_cards(AttemptFolder(attempt), leased)


@functools.cache
def _watch_for_sigterm(attempt: Path, is_first: bool) -> None:
    """Records a SIGTERM that the process handles.

    A SIGTERM counts in the first process, and in one that does the work. Helpers are ended that way on purpose.
    """
    folder = AttemptFolder(attempt)
    if is_first:
        with contextlib.suppress(OSError):
            record_signals(folder.open_signal_record())
        return
    if sys.platform != "linux" or not hasattr(os, "memfd_create"):
        return
    own_record, pid, is_waited_for = os.memfd_create("signals"), os.getpid(), _is_in_foreground_of_a_shell()
    record_signals(own_record)

    @atexit.register
    def pass_on() -> None:
        with contextlib.suppress(OSError):
            received = os.pread(own_record, os.fstat(own_record).st_size, 0)
            if received and os.getpid() == pid and own_rank().is_first and (is_waited_for or _has_built_an_optimizer()):
                os.write(folder.open_signal_record(), received)


def is_in_foreground() -> bool:
    """Whether this process is no background job, which a shell starts with SIGQUIT ignored."""
    return sys.platform == "win32" or signal.getsignal(signal.SIGQUIT) != signal.SIG_IGN


def _is_in_foreground_of_a_shell() -> bool:
    """Whether a shell script waits for this process."""
    if not is_in_foreground():
        return False
    try:
        return Path(os.readlink(f"/proc/{os.getppid()}/exe")).name in _SHELLS
    except OSError:
        return False


def _has_built_an_optimizer() -> bool:
    """Whether an optimizer has been made.

    torch marks the `step` of an optimizer's class when it makes the first instance.
    """
    module = sys.modules.get("torch.optim.optimizer")
    kinds = [module.Optimizer] if module else []
    for kind in kinds:  # grows as it goes
        if getattr(kind.step, "hooked", False):
            return True
        kinds += kind.__subclasses__()
    return False


def _write_to_own_log(folder: AttemptFolder, rank: int) -> None:
    """Gives a later rank its own log where patterns read the main one, in which its numbers would win."""
    with contextlib.suppress(OSError):
        if not folder.spec().task.patterns:
            return
        for stream in (1, 2):
            if os.path.samestat(os.fstat(stream), folder.log.stat()):
                with open(folder.rank_log(rank), "ab") as own_log:
                    os.dup2(own_log.fileno(), stream)


def install_hooks() -> None:
    if ATTEMPT_VARIABLE in os.environ:
        _join_the_attempt()
        return
    # Under `foldrunner diagnose` it is only watched.
    allocator.install(has_cards=bool(watched_folder().control().cards))
    _start_watcher()


def _join_the_attempt() -> None:
    folder = AttemptFolder(Path(os.environ[ATTEMPT_VARIABLE]))
    if spec := folder.spec_if_sound():
        loader_of(spec).join_call_as_a_script(folder)
    catch_failure_if_debugged()
    is_first = os.environ.get(SUPERVISOR_VARIABLE) == str(os.getppid())
    set_up_process(is_first=is_first)
    if spec and spec.task.kind == "command":
        from foldrunner.core.trial.command_process import set_up_command_process  # late, as a function needs none of it

        set_up_command_process(folder, spec, is_first)


def record_signals(descriptor: int) -> None:
    """Makes each handled signal add a byte to this file. Unlike a pipe, a file never fills up.

    Lightning, for one, handles a SIGTERM and then exits as if it had finished. No handler of ours is installed.
    """
    if sys.platform == "win32":
        return

    def stop_in_fork() -> None:
        """Stops recording: a pool ends its workers with SIGTERM, which says nothing about the trial."""
        current = signal.set_wakeup_fd(-1)
        if current != descriptor:  # the task has set one of its own
            signal.set_wakeup_fd(current)

    os.set_blocking(descriptor, False)
    signal.set_wakeup_fd(descriptor)
    os.register_at_fork(after_in_child=stop_in_fork)


_CARDS = "CUDA_VISIBLE_DEVICES"


def cards_within(leased: str, wanted: str, parents: str | None) -> str | None:
    """Returns what a request for cards means inside a lease, or `None` if it cannot be met there."""
    if wanted == parents:  # the parent obeyed this line of the script, and picked among them
        return leased
    cards, entries = leased.split(","), [entry.strip() for entry in wanted.split(",")]
    if entries in ([""], ["-1"]) or set(entries) <= set(cards):
        return wanted
    if all(entry.isdecimal() and int(entry) < len(cards) for entry in entries):
        return ",".join(cards[int(entry)] for entry in entries)
    return None


def pin_cards(folder: AttemptFolder, leased: str) -> None:
    """Keeps CUDA_VISIBLE_DEVICES on the leased cards, or a script's own choice would put every trial on one card."""
    parents = os.environ.get(PARENT_CARDS_VARIABLE)

    def keep_to_lease(wanted: str) -> str:
        if not leased:
            return NO_CARDS
        within = cards_within(leased, wanted, parents)
        if within is not None:
            return within
        with contextlib.suppress(OSError):
            folder.leave_notice(
                f"A trial sets {_CARDS}={wanted}, which is ignored: foldrunner gives each trial its card. "
                "To choose the cards, set that variable before you start the run."
            )
        return leased

    class _Environ(type(os.environ)):  # type: ignore[misc]
        def __setitem__(self, key: str, value: str) -> None:
            super().__setitem__(key, value)  # first, so that it refuses what it always does
            if variable_name(key) == _CARDS:
                super().__setitem__(key, keep_to_lease(value))

        def __delitem__(self, key: str) -> None:
            try:
                super().__delitem__(key)
            finally:
                if key == _CARDS:
                    # Gone from the mapping, or clear() would never end. CUDA and subprocesses still see the lease.
                    os.putenv(_CARDS, leased or NO_CARDS)

    os.environ.__class__ = _Environ
    os.environ[_CARDS] = os.environ.get(_CARDS, leased)  # whoever started this process may have chosen other cards


def open_pdb(frames: TracebackType) -> None:
    import pdb

    pdb.post_mortem(frames)


def catch_failure_if_debugged() -> None:
    """Opens pdb on an uncaught error under `foldrunner debug`, in a command whose code is not called by ours."""
    if DEBUGGER_VARIABLE not in os.environ:
        return
    show = sys.excepthook

    def show_and_open(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        show(kind, error, frames)
        if frames and isinstance(error, Exception) and own_rank().is_first:  # ranks share one terminal
            open_pdb(frames)

    sys.excepthook = show_and_open
