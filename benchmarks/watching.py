"""What watching costs a healthy loop with steps of about 5 ms, with `report()` at every step and without.

Short blocks of steps take turns in one trial, with the hooks and with torch's own functions put back, so that both see
the same load. The figure is the median ratio of their CPU times, plus the share of the watcher's thread.
A busy machine moves that by a point or two, so the time inside our own calls is also added up directly.
"""

from __future__ import annotations

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable

from foldrunner import Trial, run_folds
from foldrunner.worker.leaks.watcher import own_watcher

_STEP_SECONDS = 0.005
_STEPS_PER_BLOCK = 10
_ROUNDS = 100


def time_watching(trial: Trial) -> dict[str, float]:
    import torch
    from torch.optim import optimizer

    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
    adam = torch.optim.Adam(model.parameters())
    iterator = torch.utils.data.dataloader._BaseDataLoaderIter
    tables = (optimizer._global_optimizer_pre_hooks, optimizer._global_optimizer_post_hooks)
    hooks, watched_next, steps = [dict(table) for table in tables], iterator.__next__, itertools.count()

    inside = dict.fromkeys(["hooks", "report", "clock"], 0.0)

    def timed(part: str, call: Callable[..., object], *arguments: object, **named: object) -> None:
        began = time.thread_time()
        call(*arguments, **named)
        inside[part] += time.thread_time() - began

    def block(way: str) -> float:
        iterator.__next__ = watched_next if way.startswith("with") else watched_next.__wrapped__
        for table, ours in zip(tables, hooks, strict=True):
            table.clear()
            if way.startswith("with"):
                table.update(ours)
        began = time.thread_time()
        for features in itertools.islice(batches, _STEPS_PER_BLOCK):
            loss = model(features).square().mean()
            adam.zero_grad()
            loss.backward()
            adam.step()
            if way == "with report":
                trial.report(next(steps), loss=loss)
            elif way == "timed":
                timed("hooks", call_hooks)
                timed("report", trial.report, next(steps), loss=loss)
                timed("clock", lambda: None)
        return time.thread_time() - began

    def call_hooks() -> None:
        own_watcher().note_step("batch")
        for ours in hooks:
            for hook in ours.values():
                hook(adam, (), {})

    rows = 512
    for _ in range(8):  # also the warm-up
        batches = iter(torch.utils.data.DataLoader([torch.rand(rows, 256)] * 100_000, batch_size=None))
        rows = round(rows * _STEP_SECONDS * _STEPS_PER_BLOCK / block("without report"))

    times: dict[str, list[float]] = {"alone": [], "without report": [], "with report": []}
    own, whole = time.thread_time(), time.process_time()
    for ways in itertools.islice(itertools.cycle(itertools.permutations(times)), _ROUNDS):
        for way in ways:
            times[way].append(block(way))
    of_the_thread = (time.process_time() - whole) / (time.thread_time() - own) - 1
    figures = {"ms a step": statistics.median(times["alone"]) / _STEPS_PER_BLOCK * 1e3}
    for way in ("without report", "with report"):
        ratios = [watched / alone for watched, alone in zip(times[way], times["alone"], strict=True)]
        figures[f"% {way}"] = 100 * (statistics.median(ratios) - 1 + of_the_thread)
    whole = sum(block("timed") for _ in range(_ROUNDS)) - sum(inside.values())
    of_hooks, of_report = ((inside[part] - inside["clock"]) / whole for part in ("hooks", "report"))
    figures["% inside, without report"] = 100 * (of_hooks + of_the_thread)
    figures["% inside, with report"] = 100 * (of_hooks + of_report + of_the_thread)
    return figures | {"% of which the thread": 100 * of_the_thread}


def show_overhead() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = run_folds(time_watching, gpus=0, cpus=1, progress=False, out=f"{folder}/run")
        print(run.trials().filter(regex="metrics").iloc[0].round(2).to_string())
