"""Trials that all read one GiB from `prepare`."""

import os
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from monai.data import MetaTensor

VOLUMES, SHAPE = 128, (1, 128, 128, 128)  # of float32
TRIALS = 4


def arrays(data) -> list[np.ndarray]:
    Path(f"prepared-{os.getpid()}").touch()
    return [np.ones(SHAPE, np.float32) for _ in range(VOLUMES)]


def meta_tensors(data) -> list[MetaTensor]:
    return [MetaTensor(torch.from_numpy(array), meta={"case": n}) for n, array in enumerate(arrays(data))]


def _meet(trial, name: str) -> None:
    Path(f"{name}-{trial.fold}").touch()
    while len(list(Path().glob(f"{name}-*"))) < TRIALS:
        time.sleep(0.02)


def read_all(trial) -> dict[str, float]:
    _meet(trial, "started")
    before, began = psutil.Process().memory_full_info().pss, time.perf_counter()
    volumes = trial.shared
    opening = time.perf_counter() - began
    _meet(trial, "opened")
    assert all(volume.min() == 1 for volume in volumes)
    _meet(trial, "read")
    share = psutil.Process().memory_full_info().pss - before  # a page that four processes map counts a quarter
    _meet(trial, "measured")
    return {"opening": opening, "share": share}
