"""Comparisons of runs, the wide table and the history."""

import json
import math
import re
import shutil
import subprocess
import warnings
from pathlib import Path

import pandas as pd
import pytest
from support.stored import StoredRun, scored

from foldrunner import FoldrunnerWarning, compare_runs, run_folds
from foldrunner.core.store.records import Report, Selection
from foldrunner.errors import ArgumentError, DataError

pytestmark = pytest.mark.filterwarnings("error::foldrunner.errors.FoldrunnerWarning")

SCORES = {"a": [0.8, 0.7, 0.9, 0.85], "b": [0.6, 0.65, 0.7, 0.8], "c": [0.5, 0.6, 0.55, 0.6]}
CASES = [{"name": f"scan{number}", "size": number} for number in range(6)]


def test_runs_compare_as_the_configs_of_one_run_would(project):
    together = scored(SCORES, sizes=(30, 10)).run.compare("score")
    ours = scored({name: SCORES[name] for name in "ab"}, sizes=(30, 10), path="ours").run
    scored({"c": SCORES["c"]}, sizes=(30, 10), path="old")
    table = compare_runs({"ours": ours, "baseline": "old"}, "score")
    figures = ["a", "b", "n", "difference", "t", "p", "p_holm"]
    assert table[figures].equals(together[figures])
    assert table[["a_run", "b_run"]].values.tolist() == [["ours", "ours"], ["ours", "baseline"], ["ours", "baseline"]]

    printed = json.loads(project.cli("compare", "ours", "baseline=old", "--metric", "score", "--json").out)
    assert [row["p_holm"] for row in printed["comparison"]] == table["p_holm"].tolist()
    assert (
        "| ours: model=a | baseline |"
        in project.cli("compare", "ours", "baseline=old", "--metric", "score", "--table", "markdown").out
    )


def first_index(trial):
    return trial.val_indices[0] + trial.seed % 7


def k_fold(*arguments, **options):
    from sklearn.model_selection import KFold  # here, or each trial of this module would import it

    return KFold(*arguments, **options)


def run_on(data, out, cv=None, **options):
    return run_folds(first_index, data, cv=cv or k_fold(2), out=out, progress=False, **options)


@pytest.mark.slow
def test_other_cases_or_splits_are_refused_with_the_difference():
    first = run_on(CASES, "first")
    assert compare_runs({"a": first, "b": run_on(CASES, "seed", seed=5)}, "score")["n"].tolist() == [2]
    assert compare_runs({"a": first, "b": run_on(pd.DataFrame(CASES), "frame")}, "score")["n"].tolist() == [2]
    others = {
        r"6 cases.*\b4\b": (CASES[:4], None),
        "order": (CASES[::-1], None),
        "case 5.*'size'.* 5 .* 9": ([*CASES[:5], CASES[5] | {"size": 9}], None),
        "2 folds.*3 folds": (CASES, k_fold(3)),
        "fold 0.*repeat 0.*valid": (CASES, k_fold(2, shuffle=True, random_state=0)),
    }
    for number, (difference, (data, cv)) in enumerate(others.items()):
        with pytest.raises(DataError, match=difference):
            compare_runs({"a": first, "b": run_on(data, f"other{number}", cv, only_folds=0)}, "score")


def test_runs_whose_masks_differ_are_not_paired_and_a_touched_mask_is_the_same(project):
    cases = [{"label": str(project.write(f"mask{number}.nii", f"mask {number}"))} for number in range(4)]
    first = run_on(cases, "first")
    project.write("mask2.nii", "mask 2")
    assert compare_runs({"a": first, "b": run_on(cases, "touched", only_folds=0)}, "score")["n"].tolist() == [1]
    project.write("mask2.nii", "MASK 2")
    with pytest.raises(DataError, match=r"mask2\.nii"):
        compare_runs({"a": first, "b": run_on(cases, "corrected", only_folds=0)}, "score")


@pytest.mark.torch
@pytest.mark.slow
def test_transforms_do_not_make_other_cases():
    from monai.data import Dataset
    from monai.transforms import Lambdad

    runs = {name: run_on(Dataset(CASES, Lambdad("size", change)), name) for name, change in [("a", abs), ("b", float)]}
    assert compare_runs(runs, "score")["difference"].tolist() == [0]


def test_runs_without_data_pair_by_fold_with_a_warning():
    runs = {name: scored({name: SCORES[name]}, path=name).run for name in "ab"}
    with pytest.warns(FoldrunnerWarning, match="without data.*'a', 'b'"):
        assert compare_runs(runs, "score")["difference"].tolist() == pytest.approx([0.125])
    with pytest.raises(ArgumentError, match=r"'a'.*'dice'"):
        compare_runs(runs, "dice")
    with pytest.raises(ArgumentError, match="runs must"):
        compare_runs(list(runs.values()), "score")


def two_metrics():
    stored = StoredRun([{"net_name": "[U_Net] & 50%"}, {"net_name": r"\input{x} #$^~"}], folds=2)
    for config, (dice, distance) in enumerate([(0.9, 2e-5), (0.7, 1e-6)]):
        for fold in range(2):
            stored.attempt(config, fold, metrics={"dice_%&": dice + fold / 50, "hd95": distance * (fold + 1)})
    return stored.run


def test_a_config_without_spread_is_not_bold_behind_one_that_is_shown_to_be_worse():
    scores = {"perfect": [1.0] * 5, "fair": [0.8, 0.81, 0.79, 0.82, 0.78], "dummy": [0.5] * 5}
    run = scored(scores, selection=Selection("score", "max")).run
    rows = [row for row in run.export("markdown", layout="wide").splitlines() if "**" in row]
    assert len(rows) == 1 and "perfect" in rows[0]


def test_the_wide_table_guesses_no_direction(project):
    run = two_metrics()
    table = run.export("markdown", layout="wide")
    assert "| 0.9100 ± 0.0141 |" in table and "**" not in table and "Bold" not in table
    assert project.cli("report", "run", "--layout", "wide", "--table", "latex").out == run.export(
        "latex", layout="wide"
    )
    run.export("csv", "wide.csv", layout="wide")
    assert pd.read_csv("wide.csv")["dice_%&.mean"].tolist() == pytest.approx([0.91, 0.71])


def bold_in(run):
    return re.findall(r"\| \w+=(\w+) \| \*\*", run.export("markdown", layout="wide"))


@pytest.mark.parametrize(
    ("scores", "mode", "bold"),
    [
        ({"a": [0.9, 0.92, 0.91], "b": [0.5, 0.51, 0.53]}, "max", ["a"]),
        ({"a": [0.9, 0.92, 0.91], "b": [0.5, 0.51, 0.53]}, "min", ["b"]),
        ({"a": [0.9, 0.92, 0.91], "tied": [0.91, 0.9, 0.91], "b": [0.5, 0.51, 0.53]}, "max", ["a", "tied"]),
        ({"a": [0.7, 0.8, 0.9], "tied": [0.9, 0.8, 0.70003]}, "max", []),
        ({"lucky": [0.99, 0.99, None], "a": [0.9, 0.92, 0.91], "b": [0.5, 0.51, 0.53]}, "max", ["a"]),
    ],
)
def test_bold_needs_every_split_and_a_real_difference(scores, mode, bold):
    warnings.filterwarnings("ignore", "Means leave out")
    assert bold_in(scored(scores, selection=Selection("score", mode)).run) == bold


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_wide_table_compiles():
    two_metrics().export("latex", "table.tex", layout="wide")
    Path("paper.tex").write_text(r"\documentclass{article}\begin{document}\input{table}\end{document}")
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper"]
    compiled = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert compiled.returncode == 0, compiled.stdout


def test_the_history_is_joined_across_restarts_and_begins_anew_with_the_training():
    stored = StoredRun([{"lr": 0.1}], folds=2)
    stored.attempt(0, 0, "crashed", reports=[(step, {"loss": 9.0}) for step in range(4)])
    stored.attempt(0, 0, reports=[(2, {"loss": 2.0}), (3, {"loss": 3.0}), (3, {"dice": 0.5})])
    stored.attempt(0, 1, "crashed", reports=[(step, {"loss": 9.0}) for step in range(4)])
    stored.attempt(0, 1, reports=[(0, {"loss": 1.0})])
    history = stored.run.history()
    assert set(history) >= {"trial", "config", "repeat", "fold", "step", "metric", "value", "params.lr"}
    assert history[["fold", "step", "metric", "value"]].values.tolist() == [
        [0, 0, "loss", 9],
        [0, 1, "loss", 9],
        [0, 2, "loss", 2],
        [0, 3, "loss", 3],
        [0, 3, "dice", 0.5],
        [1, 0, "loss", 1],
    ]


def test_the_matches_of_two_attempts_never_make_one_curve():
    stored = StoredRun([{}], folds=1)
    for status, epochs in (("crashed", [0, 1, 2]), ("done", [3])):
        attempt = stored.attempt(0, 0, status, reports=[(epoch, {"loss": epoch}) for epoch in epochs])
        attempt.append_matches(Report(step, {"dice": epoch}, 0.0, 1, {}) for step, epoch in enumerate(epochs))
    history = stored.run.history()
    assert history.query("metric == 'loss'")["value"].tolist() == [0, 1, 2, 3]
    assert history.query("metric == 'dice'")[["step", "value"]].values.tolist() == [[0, 3]]


def predict_x(trial):
    trial.save_predictions([{"dice": trial.params["x"]} for _ in trial.val])
    return {"dice": trial.params["x"] + math.sin(trial.fold * trial.params["x"]) / 200}


def test_a_config_that_the_latest_call_left_out_is_best_nowhere():
    call = {"cv": 2, "maximize": "dice", "start_method": "forkserver", "progress": False, "out": "run"}
    run_folds(predict_x, list(range(12)), params={"x": [1, 2, 3]}, **call)
    run = run_folds(predict_x, list(range(12)), params={"x": [1, 2]}, **call)
    assert run.best().params == run.score_of_best("dice").params == {"x": 2}
    assert bold_in(run) == ["2"]
    assert ranks_in_the_report(run) == [("1", "x=2"), ("2", "x=1"), (None, "x=3 (earlier call)")]


def ranks_in_the_report(run):
    page = run.write_report().read_text(encoding="utf-8")
    rows = re.findall(r'>([^<>]+)</td><td class="name" title="\w+"><span class="key">(.*?)<', page)
    return [(rank if rank.isdigit() else None, name) for rank, name in rows]


def test_the_same_configs_compete_without_an_objective():
    call = {"cv": 2, "start_method": "forkserver", "progress": False, "out": "run"}
    run_folds(predict_x, list(range(12)), params={"x": [1, 2]}, **call)
    run = run_folds(predict_x, list(range(12)), params={"x": [2]}, **call)
    assert run.best("dice", mode="min").params == run.score_of_best("dice", mode="min").params == {"x": 2}


def test_an_infinite_objective_is_best_nowhere():
    run = scored({"a": [1, math.inf], "b": [1, 2]}, selection=Selection("score", "max")).run
    assert run.best().params == {"model": "b"}
    assert ranks_in_the_report(run) == [("1", "model=b"), (None, "model=a")]


@pytest.mark.slow
def test_pruned_configs_are_marked_in_the_tables_of_cases(project):
    call = {"cv": 6, "maximize": "dice", "start_method": "forkserver", "progress": False, "out": "run"}
    run = run_folds(predict_x, list(range(12)), params={"x": [0.111, 0.222, 0.333, 0.444, 9]}, prune="folds", **call)
    predictions = run.predictions()
    assert predictions.query("not pruned")["prediction.dice"].tolist() == [9] * 12 and predictions["pruned"].any()
    assert ", pruned \\\\" in run.export("latex")
    assert project.cli("report", "run", "--pooled", "dice", "--table", "markdown").out.count("(pruned)") == 4
    assert "pruned" in project.cli("report", "run", "--compare", "dice").err


MODELS = "def small():\n    return 1\n"
STUDY = """
import sys, numpy, models
from foldrunner import run_folds

def train(trial):
    return getattr(models, trial.params["model"])() + numpy.sqrt(trial.fold)

if __name__ == "__main__":
    run = run_folds(train, cv=2, params={"model": sys.argv[2:]}, out="run", on_change=sys.argv[1], progress=False)
    print(run.export(layout="methods"))
"""


def test_the_methods_tell_of_earlier_code_and_of_the_libraries_that_trials_loaded(project):
    project.write("study.py", STUDY)
    project.write("models.py", MODELS)
    text = project.python("study.py", "refuse", "small").out
    assert "NumPy" in text and "scikit-learn" not in text and "PyTorch" not in text
    added = MODELS + "def large():\n    return 2\n"
    project.write("models.py", added)
    assert "code" not in project.python("study.py", "refuse", "small", "large").out
    project.write("models.py", added.replace("1", "3"))
    text = project.python("study.py", "keep", "small", "large").out
    assert re.search(r"1 configuration\b[^.]*all trainings[^.]*other code", text)
