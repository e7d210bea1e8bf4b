"""Numbers are read and ranked rightly, in whatever form they come."""

import collections
import dataclasses
import json
import math
import random
import sys

import numpy as np
import pandas as pd
import pytest

from foldrunner import Command, FoldrunnerError, FoldrunnerWarning, load_run, run_folds
from foldrunner.commands.patterns import last_matches
from foldrunner.core.trial.metrics import metrics_in_result
from foldrunner.results.report.charts import Outline


def read(project, pattern, log):
    (project.path / "log").write_text(log)
    return last_matches(project.path / "log", {"loss": pattern})["loss"]


@pytest.mark.parametrize(
    "pattern",
    [
        r"loss: ([0-9.]+)",
        r"loss: (\d+\.\d+)",
        r"loss: ([\d.]+), took",
        r"loss: -?([0-9.]+)",
        r"loss: (-?\d+\.\d+)",
        r"loss: ([0-9.e-]+)",
        r"loss\D+([0-9.]+)",
        r"loss.*?([0-9.]+)",
        r"loss.*([0-9.]+), took",
        r"(?i)LOSS:\s*(?P<value>\d*\.?\d+)",
        r"([0-9.]+), took",
        r"loss: (\S+),",
    ],
)
def test_the_last_number_is_read_whole_however_it_is_printed(project, pattern):
    draw = random.Random(0)
    for _ in range(100):
        usual = draw.choice([1, -1]) * draw.random() * 10.0 ** draw.randint(-8, 3)
        value = draw.choice([usual] * 6 + [math.nan, math.inf, -math.inf])
        text = format(value, draw.choice([".4f", ".3e", ".2E", "", "+.3f"]))
        reading = read(project, pattern, f"epoch 1 loss: 0.5, took long\nepoch 2 loss: {text}, took long\nend\n")
        assert reading == pytest.approx(float(text), nan_ok=True), text


@pytest.mark.parametrize(
    ("pattern", "log", "value"),
    [
        (r"dice.*?([0-9.]+)\.pt", "saved dice-0.85.pt", 0.85),
        (r"loss -([0-9.]+)", "loss -0.25", 0.25),
        (r"loss - ([0-9.]+)", "loss - 0.25", 0.25),
        (r"epoch\.(\d+)", "epoch.12", 12),
        (r"loss: (\d+)", "loss: 0.85", 0.85),
        (r"loss:  ([0-9.]+)", "loss:  0.3\nloss: -0.9", -0.9),
        (r"loss:(\s*[0-9.]+)", "loss: 0.3\nloss: -0.5", -0.5),
        (r"loss: ([0-9.]+)", "loss: 0.3\nloss:   inf", math.inf),
        (r"loss: ([0-9.]+)", "loss: 0.3\nloss: tensor(inf)", math.inf),
        (r"loss: ([0-9.]+)", "loss: 1\nloss: \N{MINUS SIGN}0.5", -0.5),
        (r"loss: ([0-9.]+)", "loss: 1.e-05", 1e-05),
        (r"^(\d+),", "3,4", 3),
        (r"loss: (-?[0-9,.]+)", "loss: 0,5\nloss: -0,85", -0.85),
        (r"loss: (-?[0-9,.]+)", "loss: 1,234.5, and so on", 1234.5),
        (r"loss: ([0-9.]+)", "loss: 0.5,0.6", 0.5),
        (r"loss.*?(\d+\.\d+)", "loss of epoch 3: 0.25", 0.25),
        (r"loss: ([0-9.]+)", "loss: 0.5\nloss: information\nlr: -1e-4", 0.5),
        (r"(0\.\d{4})", "0.1234\ntook 12 s", 0.1234),
    ],
)
def test_what_only_looks_like_part_of_a_number(project, pattern, log, value):
    assert read(project, pattern, log) == value


@pytest.mark.parametrize(
    ("pattern", "log", "passed_over"),
    [
        (r"loss: (0\.\d+)", "loss: 0.9\nloss: 1.000", "1.000"),
        (r"loss.*?(\d+\.\d+)", "loss 5e-05 acc 0.9", "5e-05"),
        (r"^([0-9.]+)$", "0.9\n-0.3", "-0.3"),
    ],
)
def test_a_number_that_the_pattern_may_have_meant_is_an_error(project, pattern, log, passed_over):
    with pytest.raises(FoldrunnerError, match=f"passed over {passed_over} in"):
        read(project, pattern, log)


def test_so_is_a_number_beside_a_nan(project):
    with pytest.raises(FoldrunnerError, match=r"passed over 0\.91"):
        read(project, r"loss.*?([0-9.]+)", "loss (ignoring NaN): 0.91")


@pytest.mark.parametrize("text", ["0,85", "-0,85", "1,234.5"])
def test_a_comma_inside_a_number_is_an_error(project, text):
    with pytest.raises(FoldrunnerError, match=f"cut at a comma in 'loss: {text}'"):
        read(project, r"loss: ([0-9.]+)", f"loss: {text}")


def test_a_commands_doubts_stay_with_its_result(project):
    script = """echo acc 0.9; echo '{{"per_class": [1, 2], "note": "ok"}}' > {dir}/metrics.json"""
    with pytest.warns(FoldrunnerWarning, match="'note' is left out"):
        run = run_folds(Command(["sh", "-c", script], metrics={"acc": r"acc (0\.\d+)"}), out="run")
    assert run.summary().set_index("metric")["mean"].to_dict() == {"per_class.0": 1, "per_class.1": 2, "acc": 0.9}
    assert "is left out" in run.write_report().read_text()


@dataclasses.dataclass
class Scores:
    dice: float
    per_class: tuple


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        ({"dice": np.array([1, 2])}, {"dice.0": 1, "dice.1": 2}),
        ({"dice": np.array([[3]])}, {"dice": 3}),
        ({"confusion": np.array([[1], [2]])}, {"confusion.0.0": 1, "confusion.1.0": 2}),
        ({"val": {"macro avg": {"f1": 1}, 0: 2}}, {"val.macro avg.f1": 1, "val.0": 2}),
        ({"dice": pd.Series({"liver": 1, "spleen": 2})}, {"dice.liver": 1, "dice.spleen": 2}),
        (pd.DataFrame({"dice": [1]}, index=["liver"]), {"dice.liver": 1}),
        ([{"test_acc": 1}], {"test_acc": 1}),
        ((1, 2), {"score.0": 1, "score.1": 2}),
        (collections.namedtuple("Pair", "dice loss")(1, 2), {"dice": 1, "loss": 2}),
        (Scores(1, (2, 3)), {"dice": 1, "per_class.0": 2, "per_class.1": 3}),
    ],
)
def test_metrics_as_libraries_give_them(returned, expected):
    metrics = metrics_in_result(returned)
    assert (metrics.numbers, metrics.left_out) == (expected, {})


def test_a_masked_number_is_nan():
    means = np.ma.masked_invalid([[1, math.nan]]).mean(axis=0)
    numbers = metrics_in_result({"dice": means, "last": means[1]}).numbers
    assert numbers == pytest.approx({"dice.0": 1, "dice.1": math.nan, "last": math.nan}, nan_ok=True)


def per_case():
    return {case: [0.5] * 104 for case in range(250)}


def endless():
    held = []
    held.append(held)
    return held


@pytest.mark.parametrize(
    "odd", ["0.9", None, object(), 1j, 10**400, np.zeros((50, 50)), [[0] * 50] * 50, endless(), per_case()]
)
def test_an_unusable_value_costs_no_other(odd):
    metrics = metrics_in_result({"odd": odd, "dice": 1})
    assert (metrics.numbers, list(metrics.left_out)) == ({"dice": 1}, ["odd"] if isinstance(odd, str) else [])


@pytest.mark.parametrize(
    ("returned", "count"),
    [
        (np.zeros(20), 20),
        (np.zeros(21), 0),
        ((np.zeros(11), np.zeros(11)), 0),
        (pd.DataFrame({"y": range(11), "p": range(11)}), 0),
        (pd.Series(range(21)), 0),
        (pd.Series({f"organ{number}": 1 for number in range(21)}), 21),
        ({"dice": np.zeros(104)}, 104),
        ({"dice": 1, "predictions": np.zeros((140, 2))}, 1),
        ((0.9, object()), 1),
        (endless(), 0),
    ],
)
def test_predictions_are_not_spread_into_metrics(returned, count):
    assert len(metrics_in_result(returned, cases=140).numbers) == count


@pytest.mark.filterwarnings("error::foldrunner.FoldrunnerWarning")
def test_as_many_classes_as_one_fold_has_cases_are_scores_in_every_fold():
    def train(trial):
        return {"dice": [trial.fold] * 24, "predictions": [0.5] * len(trial.val)}

    summary = run_folds(train, list(range(71)), cv=3, start_method="forkserver").summary()
    assert summary["metric"].tolist() == [f"dice.{number}" for number in range(24)]
    assert set(summary["mean"]) == {1}


@pytest.mark.torch
def test_a_finished_fold_is_kept_and_not_trained_again():
    def train(trial):
        import torch

        logged = {"step": 30, "self": 1, "dice": torch.tensor([0.5, 0.25], requires_grad=True), "figure": object()}
        trial.report(step=1, loss=1)
        trial.report(3, **logged)
        return torch.nn.Linear(1, 1)

    with pytest.warns(FoldrunnerWarning, match="'figure' is left out"):
        run = run_folds(train, retries=1)
    assert run.trials()["attempts"].tolist() == [1]
    means = run.summary().set_index("metric")["mean"].to_dict()
    assert means == {"loss": 1, "step": 30, "self": 1, "dice.0": 0.5, "dice.1": 0.25}


def test_an_outline_keeps_the_ends_and_every_spike():
    outline, spikes = Outline(), {7: 9.0, 60_001: -9.0}
    for step in range(100_000):
        outline.add((step, spikes.get(step, 0.0)))
    points = dict(outline.points())
    assert len(points) <= 802
    assert points.items() >= (spikes | {0: 0, 99_999: 0}).items()


@pytest.mark.slow
def test_a_million_reports_fit_in_the_parent_and_in_the_report(project):
    line = {"step": 0, "metrics": {"loss": 0.5, "dice": 0.5}, "time": 0, "pid": 1, "memory": {"ram": 1}}
    body = f"""
        import atexit
        # Not ru_maxrss, which starts at the size of the process that started this one.
        atexit.register(lambda: print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]))
        def train(trial):
            with open(trial.dir.parent / "attempt-1" / "events.jsonl", "w") as file:
                for step in range(1_000_000):
                    print({json.dumps(line)!r}.replace("0", str(step), 1), file=file)
    """
    assert int(project.study(body).out) < 300 * 1024
    assert project.column("metrics.dice") == [0.5]
    assert ">800000<" in (project.path / "run" / "report.html").read_text()


@pytest.mark.slow
def test_an_earlier_sweep_on_an_easy_fold_does_not_win(project):
    app = """
        import hydra
        @hydra.main(version_base=None, config_path=None)
        def main(cfg):
            return [0.9, 0.5, 0.5][cfg.fold] + cfg.bonus
        if __name__ == "__main__":
            main()
    """
    project.write("app.py", app)

    def sweep(*overrides):
        project.start(
            sys.executable, "app.py", "-m", "hydra/launcher=foldrunner", "hydra.sweep.dir=run", *overrides
        ).finish()
        return load_run("run")

    sweep("+fold=0", "+bonus=0")
    assert sweep("+fold=0,1,2", "+bonus=0.05").best("score", mode="max").params == {"bonus": 0.05}
