import os
import pickle
import sys

import numpy as np

from foldrunner import Slurm, Trial, current_trial, run_folds

STEP = 0.25


def prepare(cases):
    return pickle.PickleBuffer(bytes([1, 0, 0, 1] * 1024))  # mapped, yet needing no version of NumPy


def train(trial: Trial):
    scale = trial.params["scale"]
    if (scale, trial.fold) == (2, 1) and not os.path.exists("mended"):
        raise ValueError("scan 2 has no label")
    if scale != 2 and trial.fold == 1 and trial.params["batch"] > 2:
        raise MemoryError
    for epoch in range(trial.load_checkpoint() or 0, 3):
        current_trial().report(epoch, loss=1 / (epoch + 1))
        trial.save_checkpoint(epoch + 1)
    (trial.dir / "model.txt").write_text("weights")
    mask = np.frombuffer(trial.shared, np.uint8)[:4].reshape(2, 2)
    trial.save_predictions([{"mask": mask, "file": trial.dir / "model.txt"} for _ in trial.val])
    return {"dice": scale / 2 + trial.fold * STEP, "hd95": float("nan") if trial.fold else 3}


if __name__ == "__main__":
    run_folds(
        train,
        "cases.csv",
        cv=2,
        params={"scale": [int(word) for word in sys.argv[1:]], "batch": 8, "roi": (4, 4)},
        prepare=prepare,
        gpus=0,
        memory="1GiB",
        on_oom=[{"batch": 2}],
        executor=Slurm(time="10m", trials_per_job=2) if os.path.exists("on-slurm") else None,
        out="run",
    )
