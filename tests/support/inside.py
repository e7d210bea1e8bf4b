"""What tests and their trials both use. Light to import."""

import contextlib
import ctypes
import os
import time
from pathlib import Path

MIB, GIB = 2**20, 2**30
COMPUTE, GRAPHICS, MPS, EVEN_DEAD = 1, 2, 4, 8


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up after {seconds} s"
        time.sleep(0.02)
    return value


def mark(name, text=""):
    """Leaves a sign in the working directory, which the test and its trials share."""
    draft = Path(f".mark{os.getpid()}")
    draft.write_text(str(text))
    draft.replace(f"{name}.mark")


def marked(name):
    return Path(f"{name}.mark").exists()


def marks(pattern):
    texts = []
    for path in sorted(Path().glob(f"{pattern}.mark")):
        with contextlib.suppress(FileNotFoundError):  # another trial has taken it back since the listing
            texts.append(path.read_text())
    return texts


def wait_for_mark(name):
    wait_for(lambda: marked(name))
    return marks(name)[0]


def meet(group, member, count):
    """Returns only if `count` processes get here, so they must run at the same time."""
    mark(f"{group}-{member}")
    wait_for(lambda: len(marks(f"{group}-*")) >= count)


def hang():
    time.sleep(300)


def hold(size, card=0, lists=COMPUTE):
    """Takes memory on a simulated card, without CUDA. It replaces what this process held before."""
    assert ctypes.CDLL("libnvidia-ml.so.1").holdOnCard(card, ctypes.c_ulonglong(int(size)), lists) == 0


def wait_until_seen(trial, kind, size):
    """Until the parent has read that this trial holds `size`, of "gpu" or "ram"."""
    from foldrunner.core.store.folder import RunFolder

    folder = RunFolder(trial.dir.parents[2])
    wait_for(lambda: (folder.writer().get("memory", {}).get(trial.id, {}).get(kind) or 0) >= int(size))


def tensor(size, device="cuda"):
    import torch

    return torch.empty(int(size), dtype=torch.uint8, device=device)


def take_outside_torch(size):
    """Takes memory as NCCL or CuPy would, on the current card. Gives a function that frees it."""
    import torch

    torch.cuda.synchronize()  # for a context
    runtime = ctypes.CDLL(None)
    if not hasattr(runtime, "cudaMalloc"):
        runtime = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.partition('.')[0]}")
    address = ctypes.c_void_p()
    assert runtime.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(int(size))) == 0
    return lambda: runtime.cudaFree(address)
