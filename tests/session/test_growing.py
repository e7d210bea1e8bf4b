"""A study grows by repeats or by a column, and keeps its done trials."""

import pandas as pd
import pytest

from foldrunner import run_folds
from foldrunner.core.store.folder import RunFolder
from foldrunner.errors import FolderError, FoldrunnerError

TABLE = pd.DataFrame({"patient": [n // 2 for n in range(8)], "age": range(40, 48), "fold": [0] * 4 + [1] * 4})
QUICK = {"groups": "patient", "progress": False, "start_method": "forkserver"}


def score(trial):
    return sum(trial.val_indices) * 1000 + trial.seed % 1000 + trial.params.get("x", 0)


def outcome(run):
    return run.trials()[["metrics.score", "attempts"]].to_numpy().tolist()


@pytest.mark.parametrize("cv", [2, "fold"])
def test_more_repeats_give_the_run_that_had_them_from_the_start(cv):
    run_folds(score, TABLE, cv=cv, out="run", **QUICK)
    grown = run_folds(score, TABLE, cv=cv, repeats=2, out="run", **QUICK)
    assert len(outcome(grown)) == 4
    assert outcome(grown) == outcome(run_folds(score, TABLE, cv=cv, repeats=2, out="fresh", **QUICK))
    for options in ({"cv": cv}, {"cv": 4, "repeats": 3}):
        with pytest.raises(FolderError, match="splits: was 2 repeats of 2 folds"):
            run_folds(score, TABLE, out="run", **options, **QUICK)


def best_by_repeat(trial):
    return len(trial.train) + [1, -3][trial.repeat] * trial.params["x"]


def test_the_choice_of_a_config_takes_in_the_new_repeats():
    options = {"cv": 2, "params": {"x": [0, 1]}, "maximize": "score", "refit": True, "out": "run", **QUICK}
    assert run_folds(best_by_repeat, TABLE, **options).final().params == {"x": 1}
    run = run_folds(best_by_repeat, TABLE, repeats=2, **options)
    assert run.final().params == {"x": 0} and run.trials()["attempts"].max() == 1


@pytest.mark.filterwarnings("ignore::foldrunner.FoldrunnerWarning")
@pytest.mark.parametrize("form", ["table", "list", "file"])
def test_an_added_column_is_an_edit_and_a_changed_value_is_other_data(form):
    def run(table, **options):
        table.to_csv("cases.csv", index=False)
        data = {"table": table, "list": table.to_dict("records"), "file": "cases.csv"}[form]
        return run_folds(score, data, out="run", **options, **QUICK)

    before, wider = outcome(run(TABLE)), TABLE.assign(scanner=list("AB") * 4)
    with pytest.raises(FolderError, match="case 0 is the first that differs"):
        run(wider.assign(age=1), on_change="keep")
    with pytest.raises(FolderError, match=r"the data's columns(.|\n)*on_change"):
        run(wider)
    assert outcome(run(wider, on_change="keep")) == before
    assert run(wider, on_change="rerun").trials()["attempts"].tolist() == [2, 2]


@pytest.mark.parametrize("held_out", [0, 2])
def test_a_corrected_label_keeps_the_folds_in_another_folder(held_out):
    def run(table, out, **options):
        table.to_csv("cases.csv", index=False)
        options = {"cv": 2, "repeats": 2, "stratify": "label", "groups": None, "only_folds": 0} | options
        done = run_folds(lambda trial: len(trial.val), "cases.csv", out=out, **QUICK | options)
        return RunFolder(done.dir).manifest().splits

    table = pd.DataFrame({"age": range(12), "label": [0, 1] * 6, "is_test": [n >= 12 - held_out for n in range(12)]})
    table = table if held_out else table.drop(columns="is_test")
    corrected = table.assign(label=[1, 1] + [0, 1] * 5)
    before = run(table, "run")
    with pytest.raises(FolderError, match=r"values: 'label'\n.*cv=.*run"):
        run(corrected, "run")
    assert run(corrected, "drawn") != before
    assert run(corrected, "kept", cv="run") == run(corrected, "kept", cv="run", repeats=1) == before
    for other, options, complaint in [
        (corrected[::-1], {}, "order"),
        (corrected[::-1].assign(site="north"), {}, "order"),
        (corrected[1:], {}, "12 cases"),
        (corrected, {"repeats": 3}, "2 repeats"),
    ]:
        with pytest.raises(FoldrunnerError, match=complaint):
            run(other, "refused", cv="run", **options)
