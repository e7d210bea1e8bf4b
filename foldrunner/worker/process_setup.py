"""Sets up a Python process of a trial, whether it was spawned, forked, started by a command or by the task itself."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import signal
import sys
from pathlib import Path

from foldrunner.store.attempts import AttemptFolder
from foldrunner.store.records import ATTEMPT_VARIABLE
from foldrunner.worker.allocator import allocator
from foldrunner.worker.hooks.environ import pin_cards
from foldrunner.worker.hooks.imports import watch_imports
from foldrunner.worker.hooks.signals import record_signals
from foldrunner.worker.leaks.watcher import watch_memory
from foldrunner.worker.ranks import own_rank

_SHELLS = ("sh", "bash", "dash", "zsh")


def set_up_process(*, is_first: bool, seed: int | None = None) -> None:
    """A task's process may come here twice: from `sitecustomize`, and then with its seed.

    Args:
        is_first: It is the attempt's own process, and not one that this has started.
        seed: `None` in a command, which seeds itself.
    """
    folder = AttemptFolder(Path(os.environ[ATTEMPT_VARIABLE]))
    watch_imports()
    _watch_for_sigterm(folder.path, is_first)
    has_cards = bool(os.environ.get("CUDA_VISIBLE_DEVICES"))
    if has_cards or seed is not None:
        _pin_cards_once(folder.path)
    if has_cards:
        allocator.install()
    watch_memory()
    if seed is not None:
        from foldrunner.worker.seeding import seed_everything  # late, as it imports `random`

        seed_everything(seed)
    elif not own_rank().is_first:
        _write_to_own_log(folder, own_rank().number)


@functools.cache
def _pin_cards_once(attempt: Path) -> None:
    pin_cards(AttemptFolder(attempt))


@functools.cache
def _watch_for_sigterm(attempt: Path, is_first: bool) -> None:
    """A SIGTERM counts in the first process, and in one that does the work. Helpers are ended that way on purpose."""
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


def _is_in_foreground_of_a_shell() -> bool:
    """A shell script starts its background jobs with SIGQUIT ignored."""
    if sys.platform == "win32" or signal.getsignal(signal.SIGQUIT) == signal.SIG_IGN:
        return False
    try:
        return Path(os.readlink(f"/proc/{os.getppid()}/exe")).name in _SHELLS
    except OSError:
        return False


def _has_built_an_optimizer() -> bool:
    """torch marks the `step` of an optimizer's class when it makes the first instance."""
    module = sys.modules.get("torch.optim.optimizer")
    kinds = [module.Optimizer] if module else []
    for kind in kinds:  # grows as it goes
        if getattr(kind.step, "hooked", False):
            return True
        kinds += kind.__subclasses__()
    return False


def _write_to_own_log(folder: AttemptFolder, rank: int) -> None:
    """Where patterns read the log: ranks print the same lines with other numbers, and the last would win."""
    with contextlib.suppress(OSError):
        if not folder.spec().task.patterns:
            return
        for stream in (1, 2):
            if os.path.samestat(os.fstat(stream), folder.log.stat()):
                with open(folder.rank_log(rank), "ab") as own_log:
                    os.dup2(own_log.fileno(), stream)
