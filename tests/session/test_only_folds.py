import numpy as np
import pytest

from foldrunner import load_run, run_folds
from foldrunner.errors import ArgumentError

pytestmark = pytest.mark.filterwarnings("error::foldrunner.errors.FoldrunnerWarning")


def fold_number(trial):
    return trial.fold


@pytest.mark.slow
def test_the_other_folds_stay_pending_until_a_later_call_runs_them():
    study = {"data": list(range(9)), "cv": 3, "repeats": 2, "out": "run", "progress": False}
    run = run_folds(fold_number, **study, only_folds=np.array([1]))
    assert run.ok
    assert run.trials()["status"].tolist() == ["pending", "done", "pending"] * 2
    assert run.summary()[["mean", "done", "planned"]].values.tolist() == [[1, 2, 6]]

    run = run_folds(fold_number, **study)
    assert run.trials()[["status", "attempts"]].values.tolist() == [["done", 1]] * 6


@pytest.mark.slow
def test_ok_speaks_of_the_folds_that_were_asked_for(project):
    body = "def train(trial): return 1 / trial.fold"
    project.study(body, "cv=3, only_folds=[0, 1], fail_fast=True", expected=1)
    assert project.column("status") == ["error", "cancelled", "pending"]
    assert not load_run("run").ok

    project.cli("resume", "run", "--only-folds", "1")
    assert project.column("status") == ["error", "done", "pending"]
    assert "To go on: foldrunner resume" in project.cli("status", "run").out

    project.cli("resume", "run", "--no-fail-fast", expected=1)
    assert project.column("status") == ["error", "done", "done"]


def test_only_the_outer_trials_of_these_folds_are_said_to_follow(capfd):
    nested = {"cv": 3, "inner_cv": 2, "maximize": "score", "refit": True, "start_method": "forkserver"}
    assert run_folds(lambda trial: len(trial.val), list(range(9)), **nested, only_folds=1).ok
    assert "To follow: 1 outer trial." in capfd.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"only_folds": 3}, "fold 3, which the run does not have. Its folds are 0, 1"),
        ({"only_folds": []}, "names no fold"),
        ({"only_folds": "0"}, "whole number"),
        ({"only_folds": [True]}, "whole number"),
        ({"only_folds": [-1]}, "0 or more"),
        ({"only_folds": 0, "rerun": ["r0f1"]}, "which only_folds leaves out"),
    ],
)
def test_folds_that_cannot_be_meant_are_refused(arguments, complaint):
    with pytest.raises(ArgumentError, match=complaint):
        run_folds(fold_number, cv=3, out="run", **arguments)
