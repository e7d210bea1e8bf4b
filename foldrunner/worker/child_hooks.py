"""What foldrunner does inside a Python process that it did not start itself, such as a command or a rank."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from pathlib import Path

from foldrunner.store.attempts import AttemptFolder
from foldrunner.store.records import ATTEMPT_VARIABLE
from foldrunner.system import SUPERVISOR_VARIABLE
from foldrunner.worker.allocator import watch_allocator
from foldrunner.worker.hooks.environ import pin_cards
from foldrunner.worker.hooks.imports import watch_imports
from foldrunner.worker.hooks.signals import record_signals
from foldrunner.worker.ranks import own_rank


def install_hooks() -> None:
    folder, imported = AttemptFolder(Path(os.environ[ATTEMPT_VARIABLE])), watch_imports()

    def note_imports() -> None:
        if imported:
            with contextlib.suppress(OSError):
                folder.write_imported(imported)

    atexit.register(note_imports)
    with contextlib.suppress(OSError):
        _watch_for_sigterm(folder)
    if os.environ.get("CUDA_VISIBLE_DEVICES"):
        pin_cards(folder)
        watch_allocator()


def _watch_for_sigterm(folder: AttemptFolder) -> None:
    """A SIGTERM counts in the command's own process, and in one that trains. Helpers are ended that way on purpose."""
    if os.environ.get(SUPERVISOR_VARIABLE) == str(os.getppid()):
        record_signals(folder.open_signal_record())
    elif sys.platform == "linux":
        own_record, pid = os.memfd_create("signals"), os.getpid()
        record_signals(own_record)

        @atexit.register
        def pass_on() -> None:
            with contextlib.suppress(OSError):
                received = os.pread(own_record, os.fstat(own_record).st_size, 0)
                if received and os.getpid() == pid and _has_built_an_optimizer() and own_rank().is_first:
                    os.write(folder.open_signal_record(), received)


def _has_built_an_optimizer() -> bool:
    """torch marks the `step` of an optimizer's class when it makes the first instance."""
    module = sys.modules.get("torch.optim.optimizer")
    kinds = [module.Optimizer] if module else []
    for kind in kinds:  # grows as it goes
        if getattr(kind.step, "hooked", False):
            return True
        kinds += kind.__subclasses__()
    return False
