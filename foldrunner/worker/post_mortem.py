"""Opens pdb where a trial has failed, for `foldrunner debug`."""

from __future__ import annotations

import os
import sys
from types import TracebackType

from foldrunner.store.records import DEBUGGER_VARIABLE
from foldrunner.worker.ranks import own_rank


def open_pdb(frames: TracebackType) -> None:
    import pdb

    pdb.post_mortem(frames)


def catch_failure_if_debugged() -> None:
    """For a command's Python, whose code is not called by ours."""
    if DEBUGGER_VARIABLE not in os.environ:
        return
    show = sys.excepthook

    def show_and_open(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        show(kind, error, frames)
        if frames and isinstance(error, Exception) and own_rank().is_first:  # ranks share one terminal
            open_pdb(frames)

    sys.excepthook = show_and_open
