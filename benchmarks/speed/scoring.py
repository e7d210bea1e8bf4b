"""A task that only saves a score for each case."""

import numpy as np


def save_scores(trial):
    scores = np.random.default_rng([trial.seed, trial.params["n"]]).beta(8, 2, len(trial.val))
    trial.save_predictions([{"dice": score} for score in scores.tolist()])
    return {"dice": scores.mean()}
