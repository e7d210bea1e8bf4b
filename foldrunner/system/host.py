"""What this machine offers a trial (cores, ports, shared memory), and a way to stop trials before a signal ends us."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import shutil
import signal
import socket
import threading
from collections.abc import Callable, Collection, Iterator

from foldrunner.system import cgroups

_PORTS = range(20000, 29000)  # under the kernel's ephemeral range and torch's default of 29500
_INITIAL_PID_NAMESPACE = "pid:[4026531836]"  # a constant of the kernel


@functools.cache
def usable_cores() -> int:
    from joblib import cpu_count  # honours affinity, and a quota only at the top of the hierarchy

    cores = int(cpu_count())
    return min(cores, cgroups.cpu_quota() or cores)


def free_port(taken: Collection[int]) -> int:
    draw = random.SystemRandom()  # leaves the caller's seeded generator alone
    for _ in range(100):
        port = draw.choice(_PORTS)
        if port not in taken:
            with contextlib.suppress(OSError), socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
                break
    return port


def shared_memory_bytes() -> int | None:
    return shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else None


def has_own_pids() -> bool:
    """Whether processes have other pids here than the driver sees, as in a container."""
    try:
        return os.readlink("/proc/self/ns/pid") != _INITIAL_PID_NAMESPACE
    except OSError:
        return False


@contextlib.contextmanager
def signals_deferred(on_signal: Callable[[], None]) -> Iterator[None]:
    """Call `on_signal` for Ctrl-C, SIGTERM or a hang-up, and let the signal take its course after the block."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        on_signal()

    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    previous = {}
    if threading.current_thread() is threading.main_thread():  # no other may set a handler
        for number in numbers:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):  # what nohup ignores stays ignored
                previous[number] = signal.signal(number, note)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
