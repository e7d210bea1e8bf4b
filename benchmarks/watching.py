"""What watching costs a healthy loop with steps of about 5 ms, with `report()` at every step and without.

Single steps take turns in one trial, in random order, with the hooks and without them, so that
all see the same load. The figure is the ratio of their CPU times, as a median over blocks of steps, plus the share of
the watcher's thread. Two unwatched ways against each other show the noise.
"""

from __future__ import annotations

import itertools
import os
import random
import statistics
import tempfile
import time

from foldrunner import Trial, run_folds

_WAYS = ("unwatched", "unwatched again", "without report()", "with report()")
_STEP_SECONDS = 0.005
_STEPS_PER_BLOCK = 100  # of each way; long enough to hold several of the readings, which few steps pay for
_BLOCKS = 30


def time_watching(trial: Trial) -> dict[str, float]:
    import torch
    from torch.optim import optimizer
    from torch.utils.data import DataLoader

    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
    adam = torch.optim.Adam(model.parameters())
    tables = (optimizer._global_optimizer_pre_hooks, optimizer._global_optimizer_post_hooks)
    hooks, steps = [dict(table) for table in tables], itertools.count()

    def step(way: str) -> float:
        is_watched = not way.startswith("unwatched")
        for table, ours in zip(tables, hooks, strict=True):
            table.clear()
            if is_watched:
                table.update(ours)
        began = time.thread_time()
        loss = model(next(batches)).square().mean()
        adam.zero_grad()
        loss.backward()
        adam.step()
        if way == "with report()":
            trial.report(next(steps), loss=loss)
        return time.thread_time() - began

    def block() -> dict[str, float]:
        seconds = dict.fromkeys(_WAYS, 0.0)
        for _ in range(_STEPS_PER_BLOCK):
            for way in random.sample(_WAYS, len(_WAYS)):
                seconds[way] += step(way)
        return seconds

    rows = 512
    for _ in range(4):  # also the warm-up
        batches = iter(DataLoader([torch.rand(rows, 256)] * 100_000, batch_size=None))
        rows = round(rows * _STEP_SECONDS * _STEPS_PER_BLOCK / block()["unwatched"])

    blocks = [block() for _ in range(_BLOCKS)]

    def share_of_the_thread(way: str) -> float:
        """Times the watcher's thread apart from the blocks, as that thread writes the reports."""
        own, whole = time.thread_time(), time.process_time()
        for _ in range(10 * _STEPS_PER_BLOCK):
            step(way)
        return (time.process_time() - whole) / (time.thread_time() - own) - 1

    def cost(way: str) -> float:
        return statistics.median(seconds[way] / seconds["unwatched"] for seconds in blocks) - 1

    figures = {
        "ms a step": statistics.median(seconds["unwatched"] for seconds in blocks) / _STEPS_PER_BLOCK * 1e3,
        "% between two unwatched ways": 100 * cost("unwatched again"),
    }
    for way in ("without report()", "with report()"):
        of_the_thread = share_of_the_thread(way)
        figures[f"% {way}"] = 100 * (cost(way) + of_the_thread)
        figures[f"% {way}, the thread's part"] = 100 * of_the_thread
    return figures


def show_overhead() -> None:
    # Or glibc hands back and fetches pages at some steps, which costs them a third more and drowns the figure.
    os.environ.update(MALLOC_TRIM_THRESHOLD_=str(2**30), MALLOC_MMAP_THRESHOLD_=str(2**25))
    with tempfile.TemporaryDirectory() as folder:
        run = run_folds(time_watching, gpus=0, cpus=1, progress=False, out=f"{folder}/run")
        print(run.trials().filter(regex="metrics").iloc[0].round(2).to_string())
