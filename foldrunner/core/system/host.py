"""What this machine offers a trial: cores, ports and shared memory."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import shutil
import socket
from collections.abc import Collection

from foldrunner.core.system import cgroups
from foldrunner.core.system.host_memory import spare_bytes

_PORTS = range(20000, 29000)  # under the kernel's ephemeral range and torch's default of 29500
_INITIAL_PID_NAMESPACE = "pid:[4026531836]"  # a constant of the kernel


@functools.cache
def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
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
    """Tells whether processes have other pids here than the driver sees, as in a container."""
    try:
        return os.readlink("/proc/self/ns/pid") != _INITIAL_PID_NAMESPACE
    except OSError:
        return False


def available_bytes() -> int:
    """Returns what the machine has to spare, or what this job or container has left if that is less."""
    left = cgroups.memory_left()
    return spare_bytes() if left is None else min(left, spare_bytes())
