"""Submit a cross-validation to SLURM, log out, and come back to its table.

Run it on a login node, in a folder that the nodes share:

    python tutorials/slurm.py --dry-run   # print the scripts
    python tutorials/slurm.py --detach    # submit and return
    foldrunner status runs/digits         # any time later
    python tutorials/slurm.py             # attach, wait and print the table
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier

from foldrunner import Slurm, Trial, run_folds

EPOCHS = 20


def prepare(cases: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """A job of its own, which the others wait for."""
    images, labels = load_digits(return_X_y=True)
    return images[cases] / 16, labels[cases]


def train(trial: Trial) -> dict[str, float]:
    images, labels = trial.shared
    # After a time limit or a preemption, the requeued job goes on from the last checkpoint.
    fresh = 0, SGDClassifier(alpha=trial.params["alpha"], random_state=trial.seed)
    done, model = trial.load_checkpoint() or fresh
    for epoch in range(done, EPOCHS):
        model.partial_fit(images[trial.train_indices], labels[trial.train_indices], classes=np.arange(10))
        trial.report(epoch, train_accuracy=model.score(images[trial.train_indices], labels[trial.train_indices]))
        trial.save_checkpoint((epoch + 1, model))
    return {"accuracy": model.score(images[trial.val_indices], labels[trial.val_indices])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--partition")
    parser.add_argument("--detach", action="store_true")
    parser.add_argument("--dry-run", action="store_true")
    arguments = parser.parse_args()

    executor = Slurm(arguments.partition, "15m", trials_per_job=3, wait=not arguments.detach, dry_run=arguments.dry_run)
    classes = load_digits().target
    run = run_folds(
        train,
        list(range(len(classes))),
        cv=3,
        stratify=classes,
        params={"alpha": [1e-4, 1e-2]},
        prepare=prepare,
        gpus=0,
        memory="1GiB",
        executor=executor,
        out="runs/digits",
    )
    if run.ok:
        print(run.summary().to_string(index=False))
