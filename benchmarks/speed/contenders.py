"""Runs the UNet trials one way, two at a time, and prints their losses. The parent imports no torch."""

import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

TRIALS = 24


def fit(fold: int) -> float:
    import unet

    return unet.fit(fold)


def process_per_task(method: str) -> list[float]:
    context = multiprocessing.get_context(method)
    if method == "forkserver":
        context.set_forkserver_preload(["unet", "torch._dynamo", "frozen"])
    with ProcessPoolExecutor(2, context, max_tasks_per_child=1) as pool:
        return list(pool.map(fit, range(TRIALS)))


def reused_workers() -> list[float]:
    from joblib import Parallel, delayed

    return Parallel(2)(delayed(fit)(fold) for fold in range(TRIALS))


def with_foldrunner(method: str) -> list[float]:
    from foldrunner import run_folds

    return run_folds("unet:train", cv=TRIALS, n_jobs=2, gpus=0, start_method=method).trials()["metrics.score"].tolist()


CONTENDERS = {
    "joblib, reused workers": reused_workers,
    "bare fork server": lambda: process_per_task("forkserver"),
    "foldrunner, forkserver": lambda: with_foldrunner("forkserver"),
    "ProcessPoolExecutor, spawn": lambda: process_per_task("spawn"),
    "foldrunner, spawn": lambda: with_foldrunner("spawn"),
}

if __name__ == "__main__":
    print(json.dumps(CONTENDERS[sys.argv[1]]()))
