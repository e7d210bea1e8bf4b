"""Out of memory after hundreds of steps with batch 8, and after thousands with batch 2. A leak, or too big?

Expect `leak` for both, with a warning that names the step while they still run, and `too_big` for batch 8192.
"""

import time

from machine import show, small_budget

from foldrunner import RunFailed, run_folds


class Evaluator:
    def __init__(self):
        self.predictions = []

    def process(self, scores):
        self.predictions.append(scores.detach())  # never emptied


def train(trial):
    import torch

    evaluator = Evaluator()
    for step in range(10_000):
        time.sleep(0.001)  # stands for reading a batch
        images = torch.ones(trial.params["batch_size"], 180, 180, device=trial.device)
        evaluator.process(images.sigmoid())
        trial.report(step)


def options():
    return {"params": {"batch_size": [8, 2, 8192]}, "n_jobs": 2, **small_budget()}


if __name__ == "__main__":
    try:
        run_folds(train, **options())
    except RunFailed as failure:  # no trial is done
        show(failure.run)
