"""A training with known scores and faults, as a function and as a command. It notes in a journal what it is given."""

import contextlib
import csv
import json
import math
import os
import random
import sys
from pathlib import Path

from foldrunner import current_trial
from support.inside import mark, marked, wait_for

STEPS, MIDWAY = 8, 4
_SHARES = {"broken": 0.12, "nan": 0.08, "too large": 0.25, "flaky": 0.25, "leaks": 0.25}


def distance_of(x):
    """From the best value."""
    return round(abs(x - 0.6), 6)


def true_metrics(params, val, step=STEPS - 1):
    distance = distance_of(params["x"])
    luck = random.Random(f"{distance} {val}").gauss(0, 0.002)
    dice = (1 - distance + sum(val) / 1000 + params["batch"] / 1000 + luck) * (1 - 0.5 ** (step + 1))
    return {"dice": dice, "loss": 2 - dice}


def faults_of(seed, possible, trial_id):
    return {fault for fault in possible if random.Random(f"{seed} {fault} {trial_id}").random() < _SHARES[fault]}


def largest_batch(seed, trial_id):
    """Of a trial that is too large. On no rung does 1 fit."""
    return random.Random(f"{seed} {trial_id}").choice([4, 4, 2, 2, 1])


def read_journal():
    return [json.loads(line) for line in Path("journal").read_text().splitlines()] if os.path.exists("journal") else []


def _note(trial, **more):
    with open("journal", "a") as journal:
        journal.write(json.dumps({"trial": trial.id, "attempt": trial.attempt, **more}) + "\n")


def _take_a_number():
    """Counts the run's attempts from 1, so that the test can name one without knowing whose it will be."""
    number = 1
    while True:
        with contextlib.suppress(FileExistsError):
            os.mkdir(f"number-{number}")
            return number
        number += 1


def _train(trial, params, train, val, report):
    setting = json.loads(Path("setting.json").read_text())
    faults = faults_of(setting["seed"], setting["faults"], trial.id)
    saved = trial.load_checkpoint() if setting["checkpoints"] else None
    first = saved["step"] if saved else 0
    assert not saved or saved["params"] == params, "the checkpoint is of other parameters"
    given = {"params": params, "train": train, "val": val, "visible": _ids(trial.data), "shared": trial.shared}
    number = _take_a_number()
    _note(trial, number=number, first=first, wandb=os.environ.get("WANDB_RUN_ID"), **given)
    mark(f"began-{number}")
    val = [trial.fold] if val is None else val
    for step in range(first, STEPS):
        if step == MIDWAY:
            if marked(f"hold-{number}"):
                mark(f"midway-{number}")
                wait_for(lambda: not marked(f"hold-{number}"))
            _fail(trial, faults, params, largest_batch(setting["seed"], trial.id), is_fresh=first == MIDWAY)
        if trial.stage != "refit":  # test cases are scored once
            report(step, true_metrics(params, val, step))
        if setting["checkpoints"] and step + 1 < STEPS:
            trial.save_checkpoint({"step": step + 1, "params": params})
    metrics = dict.fromkeys(["dice", "loss"], math.nan) if "nan" in faults else true_metrics(params, val)
    mark(f"ended-{number}")
    return metrics if val else None


def _fail(trial, faults, params, largest, is_fresh):
    if "leaks" in faults and not is_fresh:
        raise MemoryError
    if "too large" in faults and params["batch"] > largest:
        raise MemoryError
    if "broken" in faults and not marked("mended"):
        raise ValueError("broken")
    if "flaky" in faults and not marked(f"failed-{trial.id}"):
        mark(f"failed-{trial.id}")
        raise ValueError("flaky")


def _ids(cases):
    return None if cases is None else [int(case["number"]) for case in cases]


def prepare(cases):
    return _ids(cases)


def function(trial, params=None):
    def report(step, metrics):
        trial.report(step, **metrics)

    return _train(trial, params or trial.params, _ids(trial.train), _ids(trial.val), report)


def command(x, batch, _fold, *files):
    def show(step, metrics):
        print(f"step {step}: dice {metrics['dice']!r} loss {metrics['loss']!r}", flush=True)

    def report(step, metrics):
        if step < STEPS - 1:
            show(step, metrics)

    sides = [_ids(csv.DictReader(Path(file).read_text().splitlines())) for file in files] or [None, None]
    if metrics := _train(current_trial(), {"x": float(x), "batch": int(batch)}, *sides, report):
        show(STEPS - 1, metrics)


if __name__ == "__main__":
    command(*sys.argv[1:])
