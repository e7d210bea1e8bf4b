"""Notices a SIGTERM that the task handles itself."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Callable


def watch_for_sigterm() -> Callable[[], bool]:
    """Python writes the number of each signal that it handles to the wake-up pipe, whoever's handler it is."""
    if sys.platform == "win32":
        return lambda: False
    received, wake_up = os.pipe()
    for end in (received, wake_up):
        os.set_blocking(end, False)
    signal.set_wakeup_fd(wake_up, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))

    def was_received() -> bool:
        with contextlib.suppress(OSError):
            return signal.SIGTERM in os.read(received, 65536)
        return False

    return was_received
