"""Tasks that only save a score or a risk for each case."""

import numpy as np


def save_scores(trial):
    scores = np.random.default_rng([trial.seed, trial.params["n"]]).beta(8, 2, len(trial.val))
    trial.save_predictions([{"dice": score} for score in scores.tolist()])
    return {"dice": scores.mean()}


def save_risks(trial):
    """The cases are their own labels."""
    risks = np.random.default_rng([trial.seed, trial.params["n"]]).normal(trial.val)
    trial.save_predictions(risks)
    return {"risk": risks.mean()}
