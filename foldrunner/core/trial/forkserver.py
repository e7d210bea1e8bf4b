"""The fork server: imports a task's libraries once, and never trains. Each attempt is a new fork of it."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import warnings

from foldrunner.core.system import supervisor
from foldrunner.core.system.torch_cuda import started_cuda
from foldrunner.core.trial import main as worker
from foldrunner.core.trial.main import preload

_PROBE_SECONDS = 5


def main() -> None:
    supervisor.die_with_parent()
    start = json.loads(sys.argv[1])
    if os.getppid() != start["parent"]:
        return
    with socket.socket(fileno=start["socket"]) as requests:
        environment = dict(os.environ)
        worker.adopt(start)
        unsafe = preload(start["libraries"], has_time=lambda: True) or _why_unsafe_to_fork()
        requests.send(json.dumps({"unsafe": unsafe}).encode())
        modules = list(sys.modules)
        order = None if unsafe else _serve(requests)
    if order is None:
        os._exit(0)
    os.environ.update(order["env"])
    worker.run_attempt(start, environment | order["env"], of_server=modules)


def _serve(requests: socket.socket) -> dict[str, dict[str, str]] | None:
    """Returns in each new attempt's process with its order, and here when the parent has gone."""
    if sys.platform == "win32":
        return None
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # supervisors report to the parent, so nobody waits for them
    while True:
        message, descriptors, *_ = socket.recv_fds(requests, 65536, 8)
        if not message:
            return None
        if pid := _fork():
            for descriptor in descriptors:
                os.close(descriptor)
            requests.send(str(pid).encode())
            continue
        requests.close()
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for standard, descriptor in enumerate(descriptors[:3]):
            os.dup2(descriptor, standard)
            os.close(descriptor)
        order: dict[str, dict[str, str]] = json.loads(message)
        supervisor.supervise_a_fork(order, _fork)
        for lock in descriptors[3:]:
            os.close(lock)
        return order


def _fork() -> int:
    if sys.platform == "win32":
        raise OSError("Windows cannot fork")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of idle native threads; the probe judges those
        return os.fork()


def _why_unsafe_to_fork() -> str | None:
    if started_cuda() or _has_cuda_device_open():
        return "a library starts CUDA as it is imported"
    if threading.active_count() > 1:
        return f"a library starts the thread {threading.enumerate()[-1].name!r} as it is imported"
    if "torch" in sys.modules and not _fork_can_compute():
        return "a library runs a parallel operation or probes CUDA as it is imported, which breaks torch in a fork"
    return None


def _has_cuda_device_open() -> bool:
    """Whether CUDA's device file is open. NVML, which MONAI uses on import, leaves that file alone."""
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}") == "/dev/nvidia-uvm":
                return True
    return False


def _fork_can_compute() -> bool:
    if sys.platform == "win32":
        return False
    if pid := _fork():
        return os.waitpid(pid, 0)[1] == 0
    status = 1
    try:
        supervisor.die_with_parent()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_PROBE_SECONDS)
        torch = sys.modules["torch"]
        torch.ones(2**20, device="cpu").exp().sum()
        status = int(torch.cuda._is_in_bad_fork())
    finally:
        os._exit(status)
