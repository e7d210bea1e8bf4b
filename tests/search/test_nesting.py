"""Nested cross-validation, the refit and its test cases, in real processes."""

import json
import os
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from support.choosing_trials import recorded
from support.inside import mark, marked, wait_for_mark

from foldrunner import Command, FoldrunnerError, FoldrunnerWarning, RunFailed, load_run, run_folds
from foldrunner.core.options.run_options import Splitting
from foldrunner.core.options.selecting import Selecting
from foldrunner.session.plan_selection import plan_selection

pytestmark = pytest.mark.filterwarnings("error::foldrunner.FoldrunnerWarning")
QUICK = {"start_method": "forkserver", "progress": False, "out": "run"}


@pytest.mark.slow
def test_it_chooses_scores_and_refits_as_scikit_learn_does():
    from sklearn.datasets import make_classification
    from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold, cross_validate
    from sklearn.tree import DecisionTreeClassifier

    features, classes = make_classification(90, 6, flip_y=0.2, random_state=0)
    grid = {"max_depth": [1, 2, 4], "min_samples_leaf": [1, 6]}
    outer, inner = KFold(3, shuffle=True, random_state=1), StratifiedKFold(3, shuffle=True, random_state=2)

    def train(trial):
        tree = DecisionTreeClassifier(**trial.params, random_state=0).fit(trial.train, classes[trial.train_indices])
        (trial.dir / "tree").write_bytes(pickle.dumps(tree))
        return None if trial.stage == "refit" else tree.score(trial.val, classes[trial.val_indices])

    splits = {"cv": outer, "inner_cv": inner, "stratify": classes}
    run = run_folds(train, features, **splits, params=grid, maximize="score", refit=True, n_jobs=2, **QUICK)
    search = GridSearchCV(DecisionTreeClassifier(random_state=0), grid, cv=inner)
    theirs = cross_validate(search, features, classes, cv=outer, return_estimator=True)
    selected = run.selected()
    assert selected["metrics.score"].tolist() == theirs["test_score"].tolist()
    assert selected["inner_mean"].tolist() == pytest.approx([one.best_score_ for one in theirs["estimator"]])
    for name in grid:
        assert selected[f"params.{name}"].tolist() == [one.best_params_[name] for one in theirs["estimator"]]
    assert run.summary()[["config", "mean"]].values.tolist() == [
        ["selected", pytest.approx(theirs["test_score"].mean())]
    ]
    assert run.final().params == search.fit(features, classes).best_params_
    tree = pickle.loads((run.final().dir / "tree").read_bytes())
    assert np.array_equal(tree.predict_proba(features), search.predict_proba(features))
    with pytest.raises(FoldrunnerError, match=r"selected\(\).*final\(\)"):
        run.best()


@pytest.mark.slow
@pytest.mark.parametrize("prune", [False, "folds"])
def test_on_labels_of_pure_noise_the_nested_estimate_is_at_chance_and_the_naive_best_is_not(prune):
    labels = np.random.default_rng(0).integers(2, size=120)

    def guess(trial):
        right = np.random.default_rng([1, trial.params["luck"]]).integers(2, size=120) == labels
        return right[trial.val_indices].mean()

    call = {"cv": 3, "params": {"luck": range(40)}, "maximize": "score", "prune": prune, "n_jobs": 2, **QUICK}
    naive = run_folds(guess, list(range(120)), **call).best().mean
    nested = run_folds(guess, list(range(120)), **call | {"out": "nested"}, inner_cv=3).summary()["mean"].item()
    error = 0.5 / 120**0.5
    assert naive > 0.5 + 1.5 * error and abs(nested - 0.5) < 1.5 * error


def write_cases(project, name, patients, extra=""):
    rows = [f"{name}-{patient}-{scan}.nii,p{patient}{extra}" for patient in patients for scan in range(2)]
    project.write(f"{name}.csv", "\n".join(["image,patient", *rows]))


def seen_by(run):
    for trial in run.trials().itertuples():
        with open(f"{trial.dir}/seen") as file:
            yield trial, json.load(file)


def nested(**options):
    call = {"cv": 3, "inner_cv": 2, "groups": "patient", "params": {"x": [1, 2]}, "maximize": "dice", **QUICK}
    return run_folds(recorded, "cases.csv", **call | options)


def test_no_outer_or_test_patient_reaches_a_trial_that_takes_part_in_the_choice(project):
    write_cases(project, "cases", range(12))
    write_cases(project, "test", range(12, 15))
    run = nested(test="test.csv", prepare=len)
    trials = list(seen_by(run))
    outer = {trial.fold: set(seen["val"]) for trial, seen in trials if trial.stage != "inner"}
    assert outer[3] == {"p12", "p13", "p14"} and len(trials) == 4 * (2 * 2 + 1)
    for trial, seen in trials:
        assert not set(seen["train"]) & (set(seen["val"]) | outer[trial.fold] | outer[3])
        assert (seen["count"], seen["shared"]) == (30 if trial.stage == "refit" else 24, 30)
        if trial.stage == "inner":
            assert set(seen["train"] + seen["val"]) == {f"p{n}" for n in range(12)} - outer[trial.fold]
    predictions = run.predictions()
    assert set(predictions["config"]) == {"selected"} and predictions["index"].tolist() == list(range(24))
    assert run.pooled_score("dice")[["config", "value"]].values.tolist() == [["selected", 2]]
    assert run.final().predictions["index"].tolist() == list(range(24, 30))
    page = (run.dir / "report.html").read_text()
    assert "What each outer fold chose" in page and "On 6 test cases" in page
    assert "chosen config" in project.cli("status", "run").out
    with pytest.raises(FoldrunnerError, match="nested run has no score_of_best"):
        run.score_of_best("dice")


def test_a_choice_is_remade_when_its_inputs_change_and_other_inner_splits_are_refused(project):
    write_cases(project, "cases", range(12))
    run = nested()
    assert nested().trials()["attempts"].max() == 1
    assert nested(params={"x": [1, 2, 3]}).selected()["params.x"].tolist() == [3] * 3
    assert nested(maximize=None, minimize="loss", refit=True).selected()["params.x"].tolist() == [1] * 3
    assert run.final().params == {"x": 1} and run.trials()["attempts"].max() == 1
    for inner_cv, message in ((3, "was 2 splits, is 3"), (None, "was given, is not")):
        with pytest.raises(FoldrunnerError, match=f"inner_cv: {message}"):
            nested(inner_cv=inner_cv)


def test_an_estimate_and_a_refit_stand_until_those_of_a_new_choice_are_done():
    def train(trial):
        assert len(trial.train) and not (marked("broken") and trial.stage != "inner")
        return trial.params["x"]

    def call(values):
        choosing = {"params": {"x": values}, "maximize": "score", "inner_cv": 2, "refit": True}
        return run_folds(train, list(range(8)), cv=2, **choosing, **QUICK)

    run = call([1])
    mark("broken")
    for values in ([2], [3]):  # the second choice's trials were never done, so the first's still stand
        with pytest.warns(FoldrunnerWarning, match="Earlier results stand"):
            call(values)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FoldrunnerWarning)
            assert run.summary()["mean"].tolist() == [1] and run.final().params == {"x": 1} and not run.ok
    os.remove("broken.mark")
    assert call([3]).ok and run.summary()["mean"].tolist() == [3] and run.final().params == {"x": 3}


@pytest.mark.parametrize(("value", "rerun"), [(2, "failed"), (1, "all")], ids=["another winner", "the same"])
def test_an_estimate_stands_while_its_replacement_runs(project, value, rerun):
    body = """
        def train(trial):
            if len(trial.train) and trial.stage == "outer" and marked("hold"):
                mark("held")
                wait_for_mark("go")
            return trial.params["x"] + trial.fold + 10 * marked("go")
    """
    call = "list(range(8)), cv=2, maximize='score', inner_cv=2, start_method='forkserver'"
    project.study(body, f"{call}, params={{'x': [1]}}")
    mark("hold")
    process = project.start_study(body, f"{call}, params={{'x': [{value}]}}, rerun={rerun!r}, on_change='rerun'")
    wait_for_mark("held")
    run = load_run("run")
    with pytest.warns(FoldrunnerWarning):
        assert run.summary()[["mean", "done"]].to_numpy().tolist() == [[1.5, 2]]
    assert "running" in run.trials()["status"].tolist() and not run.ok
    mark("go")
    process.finish()
    assert run.summary()["mean"].tolist() == [value + 10.5]


def test_an_outer_split_without_a_sound_config_fails_and_a_resume_mends_it(project):
    write_cases(project, "cases", range(12))
    mark("broken")
    with pytest.warns(FoldrunnerWarning, match="not done"):
        run = nested()
    outer = run.trials().query("stage == 'outer'").sort_values("fold")
    assert outer["status"].tolist() == ["done", "error", "done"] and "could be chosen" in outer["error"].iloc[1]
    (project.path / "broken.mark").unlink()
    project.cli("resume", "run")
    assert run.ok and len(run.trials()) == 15


def test_only_folds_takes_an_outer_fold_through_and_the_refit_waits_for_all(project):
    write_cases(project, "cases", range(12))
    run = nested(only_folds=[1], refit=True)
    assert run.ok and set(run.trials().query("status == 'done'")["fold"]) == {1}
    assert run.selected()["status"].tolist() == ["pending", "done", "pending"]
    with pytest.raises(FoldrunnerError, match="The refit is not done"):
        run.final()
    assert nested(refit=True).final().params == {"x": 2}


def test_leaks_into_the_test_cases_and_within_inner_splits_are_refused(project):
    from sklearn.model_selection import KFold

    write_cases(project, "cases", range(12))
    write_cases(project, "test", [11, 12])
    with pytest.raises(FoldrunnerError, match=r"p11.*allow_leakage"):
        nested(test="test.csv")
    with pytest.raises(FoldrunnerError, match="share 1 case"):
        run_folds(recorded, [1, 2, 3, 4], cv=2, test=[4, 5])
    with pytest.raises(FoldrunnerError, match="Among the inner splits of fold 0"):
        nested(inner_cv=KFold(3, shuffle=True, random_state=0))
    assert not (project.path / "run").exists()


@pytest.mark.parametrize("form", ["column", "json"])
def test_cases_that_are_marked_as_test_stay_out_of_every_split(project, form):
    rows = [{"image": f"{n}.nii", "patient": f"p{n}"} for n in range(8)]
    if form == "column":
        pd.DataFrame(rows).assign(split=["test", *["train"] * 6, "test"]).to_csv("cases.csv", index=False)
    else:
        project.write("cases.json", json.dumps({"training": rows[1:7], "test": [rows[0], rows[7]]}))
    data = "cases.csv" if form == "column" else "cases.json"
    run = run_folds(recorded, data, cv=2, params={"x": 1}, test=True, **QUICK)
    for trial, seen in seen_by(run):
        assert len(seen["train"]) == (6 if trial.stage == "refit" else 3)
        assert {"p0", "p7"} & {*seen["train"], *seen["val"]} == ({"p0", "p7"} if trial.stage == "refit" else set())
    assert run.summary()["done"].tolist() == [2, 2]


def test_marked_cases_that_are_the_validation_set_are_refused_as_test():
    table = pd.DataFrame({"image": list("abcd"), "split": ["train", "train", "test", "test"]})
    with pytest.raises(FoldrunnerError, match="they are the validation set"):
        run_folds(recorded, table, cv="split", test=True)


@pytest.mark.parametrize("kind", [list, np.array, pd.Series, lambda values: pd.DataFrame({"a": values})])
def test_indices_of_a_refit_count_in_the_data_followed_by_the_test_cases(kind):
    def train(trial):
        return {"val": np.sum(np.asarray(trial.val)), "indexed": np.sum(np.asarray(trial.data)[trial.val_indices])}

    run = run_folds(train, kind([1, 2, 3, 4]), cv=2, test=kind([50, 60]), **QUICK)
    assert run.final().metrics == {"val": 110, "indexed": 110}


def test_peeking_at_the_test_cases_is_warned_of():
    def train(trial):
        trial.report(0, dice=trial.params["x"] + len(trial.val))

    def call(values):
        return run_folds(train, [1, 2, 3, 4], cv=2, params={"x": values}, maximize="dice", test=[5], **QUICK)

    call([1])
    with pytest.warns(FoldrunnerWarning, match="2 refits were scored on these test cases"):
        assert call([1, 2]).final().params == {"x": 2}


@pytest.mark.parametrize("task", [lambda trial: trial.fold, Command(["echo", "{fold}"], metrics={"score": r"(\d)"})])
def test_an_inner_trial_that_splits_by_its_fold_number_fails(task):
    with pytest.raises(RunFailed, match="never read its split"):
        run_folds(task, list(range(8)), cv=2, inner_cv=2, maximize="score", **QUICK)


@pytest.mark.slow
def test_the_command_line_searches_nests_and_tests_an_unmodified_script(project):
    write_cases(project, "cases", range(6))
    write_cases(project, "test", [7])
    project.write(
        "train.py", "import sys\nprint('dice', float(sys.argv[3]), 'cases', len(open(sys.argv[2]).readlines()) - 1)"
    )
    options = "--data cases.csv --groups patient --cv 2 --inner-cv 2 --test test.csv --maximize dice --out run"
    space = "--search 2 --param lr=log:1e-3..1e-1 --param depth=3..5 --param drop=0..0.5 --n-jobs 2"
    metrics = ["--metric", r"dice=dice (\S+)", "--metric", r"cases=cases (\d+)"]
    script = "python train.py {train} {val} {lr} {depth} {drop}"
    printed = project.cli("run", *options.split(), *space.split(), *metrics, "--", *script.split()).out
    final, trials = load_run("run").final(), project.trials()
    assert final.metrics == {"dice": trials["params.lr"].max(), "cases": 2} and "On the test cases" in printed
    assert 1e-3 <= final.params["lr"] <= 0.1 and final.params["depth"] in (3, 4, 5) and 0 < final.params["drop"] < 0.5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--sampler tpe", "--sampler needs --search"),
        ("--search 3", "needs something to vary"),
        ("--search 3 --param a=5..3", "the lower bound first"),
        ("--search 3 --param a=log:0..3", "above 0"),
        ("--search 3 --param a=1..2,4", "is not one range"),
        ("--search 3 --param a=1..9 --sampler tpe", "--sampler 'tpe' needs an objective"),
        ("--test a.csv --test-marked", "not both"),
    ],
)
def test_mistakes_on_the_command_line(project, words, message):
    assert message in project.cli("run", *words.split(), "--", "echo", "{a}", expected=2).err


def planned(data, cv=2, stratify=None, **choosing):
    return plan_selection(recorded, data, Splitting(cv=cv, stratify=stratify), Selecting(**choosing), None, None)


def test_a_table_keeps_its_categories_beside_the_test_cases_and_a_missing_column_is_refused():
    table = pd.DataFrame({"x": [1, 2, 3, 4], "site": pd.Categorical(list("baba"), ["b", "a"])})
    with pytest.raises(FoldrunnerError, match="'x'"):
        planned(table, test=pd.DataFrame({"site": ["c"]}))
    joined = planned(table, test=pd.DataFrame({"x": [5], "site": ["c"]})).with_test.cases.data
    assert joined["site"].cat.codes.tolist() == [0, 1, 0, 1, 2]


def test_marked_test_cases_need_no_class():
    table = pd.DataFrame(
        {"image": list("abcdef"), "y": [0, 1, 0, 1, None, None], "split": ["train"] * 4 + ["test"] * 2}
    )
    assert [sorted(table["y"][split.val]) for split in planned(table, stratify="y", test=True).splits] == [[0, 1]] * 2


def test_inner_splits_that_part_a_patient_whom_the_given_folds_keep_together_are_refused():
    table = pd.DataFrame({"patient": [f"p{n // 4}" for n in range(48)], "fold": [n // 16 for n in range(48)]})
    with pytest.raises(FoldrunnerError, match=r"Among the inner splits.*groups='patient'"):
        planned(table, cv=None, inner_cv=2, maximize="dice")


def test_the_refits_own_search_is_not_shown_as_an_outer_fold(project, capfd, monkeypatch):
    monkeypatch.setattr("foldrunner.results.terminal.progress._HEARTBEAT_SECONDS", 0)  # so that a log has the table

    def train(trial):
        assert len(trial.train)
        return trial.params["x"] or float("nan")  # which is pruned at once

    call = {"cv": 2, "inner_cv": 2, "params": {"x": [1, 0]}, "maximize": "score", "prune": "folds", "refit": True}
    with pytest.warns(FoldrunnerWarning, match="NaN"):
        run = run_folds(train, list(range(8)), **call, **QUICK | {"progress": True})
    shown = capfd.readouterr().err
    assert "fold 2" not in shown and "2 inner" not in shown
    for text in ("(fold 1, inner fold 0", "(refit, inner fold 0", "refit inner ", "in outer fold 1", "refit's search"):
        assert text in shown
    assert "(refit, inner fold 1, x=1)" in project.cli("logs", "run", f"{run.final().config}-r0f2i1").err
