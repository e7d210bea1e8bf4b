"""An Optuna trial is answered by the real one, or refused. It is never copied."""

import functools
import os
import signal
import threading

import pytest
from joblib import Parallel, delayed
from support.inside import meet

import foldrunner.integrations.joblib  # noqa: F401
from foldrunner import FoldrunnerError, isolated, load_run, run_folds

optuna = pytest.importorskip("optuna")


def new_study():
    return optuna.create_study(
        sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=2), pruner=optuna.pruners.ThresholdPruner(upper=0.6)
    )


def facts(study):
    return [(one.state.name, one.params, one.value, one.intermediate_values, one.user_attrs) for one in study.trials]


def test_a_seeded_study_equals_the_plain_one():
    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        trial.set_user_attr("seen", (trial.number, trial.params, isinstance(trial, optuna.Trial)))
        trial.report(x, 0)
        if trial.should_prune():
            raise optuna.TrialPruned
        if trial.number == 2:
            trial.study.stop()
        return x

    plain, ours = new_study(), new_study()
    plain.optimize(objective, n_trials=9)
    ours.optimize(isolated(objective, out="run", retries=1), n_trials=9)
    assert facts(ours) == facts(plain)
    states = [{"COMPLETE": "done", "PRUNED": "pruned"}[one[0]] for one in facts(plain)]
    trials = load_run("run").trials()
    assert set(states) == {"done", "pruned"} and trials["status"].tolist() == states
    assert trials["attempts"].tolist() == [1, 1, 1]


def suggest(trial, name):
    return trial.suggest_int(name, 1, 9)


@pytest.mark.parametrize(
    "objective",
    [
        lambda trial: isolated(lambda: trial.suggest_int("x", 1, 9))(),
        isolated(functools.partial(suggest, name="x")),
        lambda trial: isolated(functools.partial(suggest, trial))("x"),
        lambda trial: Parallel(backend="foldrunner")([delayed(lambda: trial.suggest_int("x", 1, 9))()])[0],
    ],
    ids=["closure", "partial", "in a partial", "joblib"],
)
def test_the_real_trial_answers(objective):
    study = new_study()
    study.optimize(objective, n_trials=1)
    assert study.best_params == {"x": study.best_value}


def test_threads_and_a_crash_that_the_study_catches():
    def objective(trial):
        meet("trials", trial.number, 2)
        if trial.number == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return trial.suggest_float("x", 0, 1)

    study = new_study()
    study.optimize(isolated(objective), n_trials=2, n_jobs=2, catch=(FoldrunnerError,))
    assert [one.state.name for one in study.trials] == ["FAIL", "COMPLETE"]


def test_the_calling_thread_answers():
    class Sampler(optuna.samplers.RandomSampler):
        def sample_independent(self, *arguments):
            threads.append(threading.current_thread())
            return super().sample_independent(*arguments)

    threads = []
    optuna.create_study(sampler=Sampler()).optimize(isolated(functools.partial(suggest, name="x")), n_trials=1)
    assert threads == [threading.current_thread()]


def test_run_folds_refuses_a_captured_trial_by_name():
    asked = new_study().ask()
    with pytest.raises(FoldrunnerError, match=r"'asked'.*Optuna"):
        run_folds(lambda trial: asked.suggest_float("x", 0, 1))
