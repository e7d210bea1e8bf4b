"""Runs a pruner over a table of curves, one trial at a time. Each gives its winner and the steps that it trained."""

from __future__ import annotations

import math
import warnings

import numpy as np
from landscapes import Table

from foldrunner.search.curves import Curve
from foldrunner.search.pruning import beaten_by_failures, prune_by_folds, prune_by_steps
from foldrunner.search.race import Race


def with_foldrunner(table: Table, by_folds: bool, by_steps: bool) -> tuple[int, int]:
    curves = -table.curves if table.lower_is_better else table.curves
    configs, splits = [str(n) for n in range(len(curves))], [str(n) for n in range(curves.shape[1])]
    race, left, work = Race(splits), {config: list(splits) for config in configs}, 0
    for config in configs:
        race.enter(config)
    while True:
        for config in beaten_by_failures(race):
            race.bring_back(config)
        ready = [config for config in configs if left[config] and config not in race.pruned]
        if not ready:
            return int(race.winner(configs)), work
        config = min(ready, key=lambda config: race.turn(config, left[config][0]))
        split, curve = left[config][0], Curve()
        for step, value in enumerate(curves[int(config), int(split)].tolist()):
            work += 1
            curve.add(step, value)
            if by_steps and prune_by_steps(race, config, split, curve):
                break
        else:
            race.finish(config, left[config].pop(0), value, curve)
            if by_folds:
                prune_by_folds(race)


def with_optuna(table: Table, pruner: object, by_steps: bool) -> tuple[int, int]:
    """By folds, Wilcoxon gets each fold's score and the others the mean so far. By steps, folds follow on."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    curves = -table.curves if table.lower_is_better else table.curves
    study = optuna.create_study(direction="maximize", pruner=pruner, sampler=optuna.samplers.RandomSampler(0))
    work, finished = 0, {}
    for config, folds in enumerate(curves):
        if by_steps:
            values, cost = folds.ravel(), 1
        elif type(pruner).__name__ == "WilcoxonPruner":
            values, cost = folds[:, -1], folds.shape[1]
        else:
            values, cost = np.cumsum(folds[:, -1]) / np.arange(1, len(folds) + 1), folds.shape[1]
        trial = study.ask()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for step, value in enumerate(values.tolist()):
                work += cost
                trial.report(value, step)
                if math.isnan(value) or (step < len(values) - 1 and trial.should_prune()):
                    study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                    break
            else:
                finished[config] = folds[:, -1].mean()
                study.tell(trial, finished[config])
    return max(finished, key=finished.get), work
