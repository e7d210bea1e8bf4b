"""A trained fold is never failed for the form of its result."""

import threading

import numpy as np
import pandas as pd
import pytest

from foldrunner import FoldrunnerWarning, run_folds


def test_arrays_and_frames_are_kept_and_are_no_metrics():
    def train(trial):
        predictions = np.array(trial.val) / 2
        trial.report(0, dice=0.5)
        if trial.fold == 0:
            return predictions, pd.DataFrame({"case": trial.val})
        return {"dice": 0.5, "predictions": predictions}

    run = run_folds(train, list(range(60)), cv=2)
    (predictions, frame), named = run.returned().values()
    assert (predictions * 2).tolist() == frame["case"].tolist() and len(named["predictions"]) == 30
    assert run.ok and run.summary()["metric"].tolist() == ["dice"]


def test_a_result_that_cannot_be_pickled_keeps_its_metrics():
    with pytest.warns(FoldrunnerWarning, match=r"dict\['lock'\]"):
        run = run_folds(lambda trial: {"dice": 1, "lock": threading.Lock()}, retries=1)
    assert run.trials()[["attempts", "metrics.dice"]].values.tolist() == [[1, 1]]
    assert run.returned() == {}
