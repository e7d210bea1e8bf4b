"""A trial is done only if it read its split, and its result says which parameters it never read."""

import sys

import pytest

from foldrunner import Command, RunFailed, run_folds
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.states import read_states
from foldrunner.core.trial.variables import constant_keys_read

ANY = {None}


class Probe:
    def __init__(self):
        self.read = set()

    @property
    def params(self):
        reader = sys._getframe(1)
        self.read.update(constant_keys_read(reader.f_code, reader.f_lasti, "params"))
        return {"lr": 1, "lr_1": 1, "depth": 2}


def by_an_alias(trial):
    settings = trial.params
    for _ in range(100):  # long enough for Python to specialize the instructions
        total = settings["lr"] + trial.params["lr"]
    return total, settings.get("width", len("ab"))


def alias_passed_on(trial):
    settings = trial.params
    return settings["lr"], dict(settings)


def alias_in_a_closure(trial):
    settings = trial.params
    return (lambda: settings["depth"])()


@pytest.mark.parametrize(
    ("task", "read"),
    [
        (lambda trial: trial.params["lr"], {"lr"}),
        (lambda trial: trial.params.get("rate"), {"rate"}),
        (lambda trial: trial.params.get("rate", 0.5) * trial.params["depth"], {"rate", "depth"}),
        (by_an_alias, {"lr", "width"}),
        (lambda trial, n=1: trial.params.get("lr_" + str(n)), ANY),
        (lambda trial, n=1: trial.params.get(f"lr_{n}", 0), ANY),
        (lambda trial, n=1: trial.params[f"lr_{n}"], ANY),
        (lambda trial: dict(**trial.params), ANY),
        (lambda trial: list(trial.params.items()), ANY),
        (lambda trial, name="params": getattr(trial, name)["lr"], ANY),
        (alias_passed_on, {"lr", None}),
        (alias_in_a_closure, ANY),
    ],
)
def test_only_constant_lookups_leave_a_parameter_unread(task, read):
    probe = Probe()
    task(probe)
    assert probe.read == read


def unread(out):
    folder = RunFolder(out)
    return [state.result.unread_params for state in read_states(folder, folder.manifest())]


def test_results_name_the_parameters_that_were_never_read(project):
    def train(trial):
        return trial.params.get("lr", 0.5) + trial.params["depth"]

    run_folds(train, cv=1, params={"learning_rate": 0.1, "depth": 3}, out="function")
    assert unread("function") == [["learning_rate"]]
    line = [sys.executable, "-c", "print('score 1')", "{depth}"]
    command = Command(line, metrics={"score": r"score (\d)"})
    run_folds(command, cv=1, params={"learning_rate": 0.1, "depth": 3}, out="command")
    assert unread("command") == [["learning_rate"]]


PRINTS = [sys.executable, "-c", "print('score 1')"]


@pytest.mark.parametrize(
    ("task", "data"),
    [
        (lambda trial: sum(trial.data[4:]), range(6)),
        (lambda trial: trial.repeat, range(6)),
        (Command([*PRINTS, "{repeat}"], metrics={"score": r"score (\d)"}), None),
        (Command(PRINTS, metrics={"score": r"score (\d)"}), None),
        (Command([*PRINTS, "{seed}"], metrics={"score": r"score (\d)"}), range(6)),
    ],
)
def test_folds_that_all_do_the_same_are_not_done(project, task, data):
    with pytest.raises(RunFailed, match="never read its split") as failed:
        run_folds(task, data and list(data), cv=2, out="run")
    assert failed.value.run.trials().status.tolist() == ["error", "cancelled" if isinstance(task, Command) else "error"]


@pytest.mark.parametrize(("words", "trained"), [([], 1), (["{depth}"], 4)])
def test_a_forgotten_placeholder_is_named_and_stops_a_sweep_of_one_experiment(project, words, trained):
    command = Command([*PRINTS, *words], metrics={"score": r"score (\d)"})
    with pytest.raises(RunFailed, match=r"\{lr\} to the command") as failed:
        run_folds(command, params={"lr": [1, 2], "depth": [3, 4]}, out="run")
    assert failed.value.run.trials().attempts.sum() == trained


def test_a_command_may_read_a_parameter_in_some_configs_only(project):
    script = "import foldrunner as f; print('score', f.current_trial().params['decay'] if {slow} else 0)"
    command = Command([sys.executable, "-c", script], metrics={"score": r"score (\d)"})
    assert run_folds(command, params={"slow": [0, 1], "decay": [3, 4]}, out="run").ok


@pytest.mark.parametrize(
    ("task", "data"),
    [
        (lambda trial: sum(trial.data[trial.fold :: 2]), range(6)),
        (lambda trial: 1, None),
        (Command([*PRINTS, "{seed}"], metrics={"score": r"score (\d)"}), None),
        (
            Command(
                [sys.executable, "-c", "import foldrunner as f; f.current_trial().report(0, a=f.current_trial().fold)"]
            ),
            None,
        ),
    ],
)
def test_any_way_to_tell_the_folds_apart_will_do(project, task, data):
    assert run_folds(task, data and list(data), cv=2, out="run").ok
