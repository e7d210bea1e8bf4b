"""Notices a SIGTERM that the task handles itself. Lightning, for one, then exits as if it had finished.

No handler is installed: Python writes the number of each signal that it handles to the wake-up descriptor.
"""

from __future__ import annotations

import os
import signal
import sys


def record_signals(descriptor: int) -> None:
    """From now on, each handled signal adds a byte to this file. Unlike a pipe, a file never fills up."""
    if sys.platform == "win32":
        return

    def stop_in_fork() -> None:
        """A pool ends its workers with SIGTERM, which says nothing about the trial."""
        current = signal.set_wakeup_fd(-1)
        if current != descriptor:  # the task has set one of its own
            signal.set_wakeup_fd(current)

    os.set_blocking(descriptor, False)
    signal.set_wakeup_fd(descriptor)
    os.register_at_fork(after_in_child=stop_in_fork)
