"""Trainers that are built one after another pile up in one process, and do not under `run_folds`."""

import json

import pytest
from support.inside import MIB

pytestmark = pytest.mark.documented

TRAINERS = """
import gc, json, sys
import psutil, torch
from monai.engines import SupervisedTrainer
from foldrunner import run_folds

gc.disable()  # collections come at unpredictable moments
network = torch.nn.Linear(3000, 3000)

def train(trial=None):
    SupervisedTrainer(
        device=torch.device("cpu"),
        max_epochs=1,
        train_data_loader=[{"image": torch.ones(2, 3000), "label": torch.ones(2, 3000)}],
        network=network,
        optimizer=torch.optim.Adam(network.parameters()),
        loss_function=torch.nn.MSELoss(),
    ).run()
    return psutil.Process().memory_info().rss

if __name__ == "__main__":
    print(json.dumps([train() for _ in range(12)]))
    run_folds(train, cv=12, n_jobs=2, out="run")
"""


def test_twelve_monai_trainers(project):
    project.write("trainers.py", TRAINERS)
    in_one_process = json.loads(project.python("trainers.py").out.splitlines()[-1])
    peaks = project.column("peak_ram_bytes")
    print(f"one process: +{(in_one_process[-1] - in_one_process[0]) / MIB:.0f} MiB")
    print(f"run_folds: peaks of {min(peaks) / MIB:.0f} to {max(peaks) / MIB:.0f} MiB")
    assert in_one_process[-1] - in_one_process[0] > 500 * MIB
    assert project.column("status") == ["done"] * 12
    weights = 3000 * 3000 * 4
    assert min(peaks) > 4 * weights  # with their gradient and Adam's two moments
    assert max(peaks) - min(peaks) < 2 * weights  # less than a single trainer leaves behind
