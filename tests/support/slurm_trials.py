"""Tasks for the tests of executors. Light to import."""

import os
import random
import time

from support.inside import mark, marked, wait_for


def own_task():
    return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"


def seeded(trial):
    return {"draw": random.random() * trial.params.get("scale", 1), "val": sum(trial.val or [trial.fold])}


def gated(trial):
    """Says where it runs, and waits for the test's word. Each attempt leaves a mark."""
    mark(f"began-{trial.fold}-{trial.attempt}", own_task())
    wait_for(lambda: marked("go") or marked(f"go-{trial.fold}"), 240)
    return trial.fold


def stepping(trial):
    """Saves step after step until the test's word, and notes each step."""
    step = trial.load_checkpoint() or 0
    mark(f"from-{trial.fold}-{trial.attempt}", step)
    while not marked("go"):
        step += 1
        with open(trial.dir / "steps", "a") as file:
            print(step, file=file)
        trial.save_checkpoint(step)
        mark(f"began-{trial.fold}-{trial.attempt}", own_task())
        time.sleep(0.1)
    return step
