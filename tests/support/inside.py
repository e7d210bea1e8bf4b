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
    """Allocates in the stand-in driver."""
    assert ctypes.CDLL("libnvidia-ml.so.1").standInHold(card, ctypes.c_ulonglong(int(size)), lists) == 0


def wait_until_seen(trial, kind, size):
    """Until the parent has read that this trial holds `size`, of "gpu" or "ram"."""
    from foldrunner.store.folder import RunFolder

    folder = RunFolder(trial.dir.parents[2])
    wait_for(lambda: (folder.writer().get("memory", {}).get(trial.id, {}).get(kind) or 0) >= int(size))


def pretend_cuda_starts(total, figures):
    """Runs the calls that torch defers until CUDA starts, against made-up figures. Gives the fractions set."""
    import types

    import torch

    fractions = {}
    torch.cuda.device_count = lambda: len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    torch.cuda.device = lambda card: contextlib.nullcontext()
    torch.cuda.get_device_properties = lambda card: types.SimpleNamespace(total_memory=total)
    torch.cuda.set_per_process_memory_fraction = lambda fraction, card: fractions.update({card: fraction})
    torch.cuda.memory_stats = lambda card=None: figures
    torch.cuda.is_initialized = lambda: True
    torch.cuda.get_rng_state_all = list
    torch.cuda.memory_stats_as_nested_dict = lambda card=None: {
        kind: {"all": {when: figures.get(f"{kind}.all.{when}", 0) for when in ("current", "peak")}}
        for kind in ("allocated_bytes", "reserved_bytes")
    }
    for call, _ in torch.cuda._queued_calls:
        if call.__module__.startswith("foldrunner"):
            call()
    return fractions
