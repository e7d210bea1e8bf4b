"""Takes this process's signals for a while, so that it can see to its children before it ends."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator


@contextlib.contextmanager
def signals_handled(names: Iterable[str], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Sets a handler for those of the signals that this system has, until the block ends."""
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    previous = {}
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        for number in numbers:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):  # what nohup ignores stays ignored
                previous[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


@contextlib.contextmanager
def signals_deferred(on_signal: Callable[[], None]) -> Iterator[None]:
    """Calls `on_signal` for Ctrl-C, SIGTERM or a hang-up, and lets the signal take its course after the block."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        on_signal()

    with signals_handled(("SIGINT", "SIGTERM", "SIGHUP"), note):
        yield
    if received:
        signal.raise_signal(received[0])
