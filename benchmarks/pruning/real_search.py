"""One real search in wall time: the full grid, `prune=True`, and Optuna's median pruner on the same configs and folds.

A small convolutional network learns scikit-learn's digits, one trial at a time on one thread.
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from foldrunner import Search, Trial, run_folds

CONFIGS, FOLDS, EPOCHS = 20, 5, 20


def accuracies(digits: np.ndarray, train: list[int], val: list[int], params: dict, seed: int) -> Iterator[float]:
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    images = torch.tensor(digits[:, :-1] / 16, dtype=torch.float32).reshape(-1, 1, 8, 8)
    classes, width = torch.tensor(digits[:, -1], dtype=torch.int64), params["width"]
    layers = nn.Conv2d(1, width, 3), nn.ReLU(), nn.Dropout(params["dropout"]), nn.Flatten(), nn.Linear(36 * width, 10)
    network = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(network.parameters(), params["lr"])
    for _ in range(EPOCHS):
        network.train()
        for batch in torch.tensor(train)[torch.randperm(len(train))].split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), classes[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            yield (network.eval()(images[val]).argmax(1) == classes[val]).double().mean().item()


def task(trial: Trial) -> None:
    curve = accuracies(trial.data, trial.train_indices, trial.val_indices, trial.params, trial.fold)
    for epoch, accuracy in enumerate(curve):
        trial.report(epoch, accuracy=accuracy)


def with_optuna(digits: np.ndarray, splits: list, configs: list[dict]) -> dict:
    """In this process, which saves it the cost of starting any."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)

    def objective(trial: optuna.Trial) -> float:
        scores = []
        for fold, (train, val) in enumerate(splits):
            for epoch, accuracy in enumerate(accuracies(digits, train, val, configs[trial.number], fold)):
                trial.report(accuracy, fold * EPOCHS + epoch)
                if trial.should_prune():
                    raise optuna.TrialPruned
            scores.append(accuracy)
        return float(np.mean(scores))

    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner())
    study.optimize(objective, n_trials=len(configs))
    return configs[study.best_trial.number]


def main() -> None:
    from scipy import stats
    from sklearn.datasets import load_digits
    from sklearn.model_selection import KFold

    digits = np.column_stack(load_digits(return_X_y=True))
    splits = [(a.tolist(), b.tolist()) for a, b in KFold(FOLDS, shuffle=True, random_state=0).split(digits)]
    space = {"lr": stats.loguniform(1e-4, 0.3), "width": [2, 4, 8, 16], "dropout": stats.uniform(0, 0.7)}
    call = {"params": Search(space, CONFIGS), "maximize": "accuracy", "start_method": "forkserver", "progress": False}
    rows, runs = [], []
    with tempfile.TemporaryDirectory() as scratch:
        for name, prune in (("the full grid", False), ("prune=True", True)):
            began = time.perf_counter()
            runs.append(run_folds(task, digits, cv=splits, prune=prune, gpus=0, out=f"{scratch}/{prune}", **call))
            rows.append((name, time.perf_counter() - began, runs[-1].best().params))
        trials = runs[0].trials()
    by_config = trials.groupby([f"params.{name}" for name in space], sort=False)["metrics.accuracy"].mean()
    configs = [dict(zip(space, values, strict=True)) for values in by_config.index]
    began = time.perf_counter()
    winner = with_optuna(digits, splits, configs)
    rows.append(("Optuna, median on steps", time.perf_counter() - began, winner))
    print("| search | seconds | of the grid | regret |\n|---|---|---|---|")
    for name, seconds, params in rows:
        regret = by_config.max() - by_config[tuple(params[key] for key in space)]
        print(f"| {name} | {seconds:.0f} | {seconds / rows[0][1]:.0%} | {regret:.4f} |")


if __name__ == "__main__":
    main()
