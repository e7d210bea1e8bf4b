"""`Run.test` and `foldrunner test`, with real processes."""

import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.inside import mark, marks, wait_for

from foldrunner import Command, FoldrunnerError, FoldrunnerWarning, RunFailed, load_run, run_folds
from foldrunner.core.store.folder import RunFolder
from foldrunner.results.external_sets import external_sets
from foldrunner.results.view import RunView

CASES = [{"patient": f"p{number // 2}", "x": number} for number in range(8)]
OSLO = [{"patient": f"o{number // 2}", "x": 100 + number} for number in range(3)]
LYON = [{"patient": "l", "x": 200}]


def note(kind, text):
    mark(f"{kind}-{time.time_ns()}", text)


def train(trial):
    """The model is one number: the fold, plus the parameter, plus the count of trainings before this one."""
    assert trial.train
    if trial.params.get("fails") == trial.fold:
        raise ValueError("this fold fails")
    weight = trial.fold + trial.params.get("add", 0) + 10 * (trial.attempt - 1)
    (trial.dir / "weight").write_text(str(weight))
    trial.save_checkpoint({"weight": weight})
    trial.save_predictions([0.5] * len(trial.val))
    return {"score": trial.params.get("add", 0) * (-1) ** trial.fold}


def predict(trial):
    note("predicted", f"{trial.test}:{trial.fold}")
    weight = int((trial.dir / "weight").read_text())
    trial.save_predictions([case["x"] + weight for case in trial.val])


def trained(**options):
    return run_folds(train, CASES, **{"cv": 2, "groups": "patient", "out": "run", "progress": False, **options})


def ensembles(path="run"):
    """Returns each ensemble's values by set, or the reason why it has none."""
    sets = external_sets(RunView(RunFolder(path)))
    return {one.name: [ensemble.absent or ensemble.values for ensemble in one.ensembles()] for one in sets}


def trial_files():
    return {path: path.read_bytes() for path in Path("run", "trials").rglob("*") if path.is_file()}


def test_the_mean_of_the_trials_is_kept_and_made_anew_only_where_it_is_outdated():
    run = trained()
    before = trial_files()
    run.test(predict, {"Oslo": OSLO, "Lyon": LYON})
    assert list(ensembles().items()) == [("Oslo", [[100.5, 101.5, 102.5]]), ("Lyon", [[200.5]])]
    assert trial_files() == before
    assert external_sets(RunView(RunFolder("run")))[0].table.groups == [0, 0, 1]

    run.test(predict, {"Oslo": OSLO, "Lyon": LYON})
    assert len(marks("predicted-*")) == 4

    trained(rerun=["r0f1"])
    assert "fold 1" in ensembles()["Oslo"][0]
    run.test(predict, {"Oslo": OSLO})
    assert marks("predicted-*")[4:] == ["Oslo:1"]
    assert ensembles()["Oslo"] == [[105.5, 106.5, 107.5]] and "fold 1" in ensembles()["Lyon"][0]

    run.test(predict, {"Oslo": OSLO[:1]})
    assert ensembles()["Oslo"] == [[105.5]]
    run.test(predict, {"Oslo": OSLO})
    assert len(marks("predicted-*")) == 7 and ensembles()["Oslo"] == [[105.5, 106.5, 107.5]]


def test_a_trial_sees_what_the_trained_one_had():
    def train_and_note(trial):
        note("trained", repr((trial.id, trial.seed, trial.params, trial.dir, [case["x"] for case in trial.train])))
        return train(trial)

    def look(trial):
        note("tested", repr((trial.id, trial.seed, trial.params, trial.dir, [case["x"] for case in trial.train])))
        assert (trial.stage, trial.shared) == ("test", 3)
        trial.save_predictions(np.full((3, 2), trial.load_checkpoint()["weight"], np.uint8) + 200)
        return {"dice": trial.fold}

    run = run_folds(train_and_note, CASES, cv=2, groups="patient", params={"add": 3}, seed=5, out="run")
    run.test(look, {"Oslo": pd.DataFrame(OSLO)}, prepare=len)
    assert sorted(marks("tested-*")) == sorted(marks("trained-*"))
    assert np.array_equal(ensembles()["Oslo"][0], np.full((3, 2), 203.5))
    assert not any("dice" in path.read_text() for path in Path("run").rglob("summary.csv"))


def test_an_ensemble_that_lacks_a_fold_is_not_scored():
    def fails_once(trial):
        if (trial.params["add"], trial.fold, trial.attempt) == (1, 1, 1):
            raise ValueError("no prediction")
        predict(trial)

    with pytest.warns(FoldrunnerWarning):
        run = trained(params=[{"add": 0}, {"add": 1}, {"add": 2, "fails": 0}])
    with pytest.warns(FoldrunnerWarning, match="(?s)add=1.*fold 1.*add=2.*fold 0"):
        run.test(fails_once, {"Lyon": LYON})
    assert [isinstance(one, list) for one in ensembles()["Lyon"]] == [True, False, False]
    run.test(fails_once, {"Lyon": LYON}, config=run.trials()["config"].unique()[1])
    assert ensembles()["Lyon"] == [[200.5], [201.5]] and len(marks("predicted-*")) == 4
    run.test(predict, {"Lyon": LYON}, config=run.trials()["config"].unique()[1])
    assert [isinstance(one, list) for one in ensembles()["Lyon"]] == [False, True]  # the first is of other code


@pytest.mark.parametrize(
    ("saved", "message"),
    [([{"dice": 0.9}], "per='config'"), (["tumour"], "tumour"), (None, "save_predictions"), ("ragged", "shapes")],
)
def test_what_has_no_mean_is_refused(saved, message):
    def save(trial):
        if saved is not None:
            trial.save_predictions([[0.5] * (trial.fold + 1)] if saved == "ragged" else saved)

    with pytest.raises(RunFailed):
        trained().test(save, {"Lyon": LYON})
    (reason,) = ensembles()["Lyon"]
    log_and_reason = reason + "".join(path.read_text() for path in Path("run", "sets").rglob("output.log"))
    assert message in log_and_reason


def test_a_nested_run_is_tested_with_the_config_that_each_fold_chose():
    def by_outer_fold(trial):
        train(trial)
        return trial.params["add"] * (-1) ** trial.fold

    def join(trial):
        trial.save_predictions([{"weights": [int((folder / "weight").read_text()) for folder in trial.dirs]}])

    options = {"cv": 2, "inner_cv": 2, "groups": "patient", "maximize": "score", "start_method": "forkserver"}
    run = run_folds(by_outer_fold, CASES, params={"add": [2, 6]}, out="run", **options)
    run.test(predict, {"each": LYON}).test(join, {"whole": LYON}, per="config")
    assert ensembles() == {"each": [[200 + (6 + 3) / 2]], "whole": [[{"weights": [6, 3]}]]}


def test_mistakes_are_named_before_any_process_starts():
    run = trained()
    for message, sets, options in [
        ("sets", OSLO, {}),
        ("sets", {}, {}),
        ("Lyon.*empty", {"Oslo": OSLO, "Lyon": []}, {}),
        ("Lyon.*lyon.csv", {"Oslo": OSLO, "Lyon": "lyon.csv"}, {}),
        ("Lyon.*patient", {"Oslo": OSLO, "Lyon": [{"x": 9}]}, {}),
        ("Oslo.*ward", {"Oslo": OSLO}, {"groups": "ward"}),
        ("Lyon.*p1", {"Oslo": OSLO, "Lyon": [*LYON, {"patient": "p1", "x": 50}]}, {}),
        ("Lyon.*p1", {"Lyon": pd.DataFrame([{"patient": "p1", "x": 50, "more": 1}])}, {}),
        (r"\.\./up", {"../up": OSLO}, {}),
        ("7", {7: OSLO}, {}),
        ("'Oslo' and 'oslo'", {"Oslo": OSLO, "oslo": LYON}, {}),
        ("per", {"Oslo": OSLO}, {"per": "fold"}),
        ("gpu_memory", {"Oslo": OSLO}, {"gpu_mem": "1GiB"}),
        ("c12", {"Oslo": OSLO}, {"config": "c12"}),
        ("on_change", {"Oslo": OSLO}, {"on_change": "keep"}),
    ]:
        with pytest.raises(FoldrunnerError, match=message):
            run.test(predict, sets, **options)
    with pytest.raises(FoldrunnerError, match=r"\{train\}"):
        run.test(Command([sys.executable, "-V", "{train}"]), {"Oslo": OSLO})
    assert not Path("run", "sets").exists()
    with pytest.warns(FoldrunnerWarning, match="Lyon"):
        run.test(predict, {"Lyon": [{"patient": "p1", "x": 50}]}, allow_leakage=True)
    assert ensembles() == {"Lyon": [[50.5]]}


def test_arrays_are_audited_by_their_values():
    features = np.random.default_rng(0).normal(size=(30, 4))
    run = run_folds(lambda trial: len(trial.train), features[:20], cv=2, out="run")
    with pytest.raises(FoldrunnerError, match=r"later.* 5 cases"):
        run.test(predict, {"later": features[15:]})


def test_a_shared_image_is_found_after_the_project_has_moved(project, monkeypatch):
    for number in range(4):
        project.write(f"before/{number}.nii", f"scan {number}")
    project.write("before/cases.csv", "image\n0.nii\n1.nii\n2.nii\n")
    project.write("before/later.csv", "image\n3.nii\n2.nii\n")
    monkeypatch.chdir("before")
    project.cli("run", "--data", "cases.csv", "--cv", 2, "--metric", "n=(\\d)", "--out", "run", "--", "wc", "{train}")
    (project.path / "before").rename(project.path / "after")
    monkeypatch.chdir(project.path / "after")
    assert "2.nii" in project.cli("test", "run", "--set", "later=later.csv", "--", "true", expected=2).err


def test_a_command_and_an_edit_that_is_interrupted_in_a_folder_that_has_moved(project):
    trained(params={"add": 4})
    pd.DataFrame(OSLO).to_csv("oslo.csv", index=False)
    project.write(
        "predict.py",
        """
        import csv, sys, time
        from foldrunner import current_trial
        from support.inside import hang, mark, marked

        weights, cases, add, fold = sys.argv[1:]
        mark(f"predicted-{time.time_ns()}", fold)
        if fold == "1" and marked("hang"):
            hang()
        weight = int(open(weights).read())
        current_trial().save_predictions([int(row["x"]) + weight + int(add) for row in csv.DictReader(open(cases))])
        """,
    )
    rest = ("--set", "Oslo=oslo.csv", "--", sys.executable, "predict.py", "{dir}/weight", "{val}", "{add}", "{fold}")
    project.cli("test", "run", *rest)
    shutil.move("run", "moved")
    project.cli("test", "moved", *rest)
    assert ensembles("moved") == {"Oslo": [[108.5, 109.5, 110.5]]} and len(marks("predicted-*")) == 2

    project.edit("predict.py", "+ int(add)", "- int(add)")
    mark("hang")
    process = project.start(sys.executable, "-m", "foldrunner", "test", "moved", *rest)
    wait_for(lambda: len(marks("predicted-*")) == 4)
    process.send_signal(signal.SIGINT)
    process.finish(130)
    Path("hang.mark").unlink()
    assert "fold 1" in ensembles("moved")["Oslo"][0]
    project.cli("test", "moved", *rest)
    assert ensembles("moved") == {"Oslo": [[100.5, 101.5, 102.5]]} and marks("predicted-*")[4:] == ["1"]
    next(Path("moved").rglob("weight")).unlink()  # as to save space
    project.cli("test", "moved", *rest)
    assert load_run("moved").ok and len(marks("predicted-*")) == 5


def test_a_hospital_that_numbers_its_patients_alike_is_told_apart_by_its_groups():
    def hospital(site, start):
        return [{"patient_id": number // 2 + 1, "from": site, "x": start + number} for number in range(8)]

    def site_and_id(case):
        return f"{case['from']}{case['patient_id']}"

    run = run_folds(train, hospital("home", 0), cv=2, groups="patient_id", out="run", progress=False)
    oslo = [case | {"uid": site_and_id(case)} for case in hospital("oslo", 100)]
    with pytest.raises(FoldrunnerError, match=r"4 groups.*pass groups"):
        run.test(predict, {"Oslo": oslo})
    with pytest.raises(FoldrunnerError, match="4 groups"):  # a column may be finer than the patients
        run.test(predict, {"Oslo": oslo}, groups="x")
    for groups in (site_and_id, {"Oslo": [case["uid"] for case in oslo]}):
        run.test(predict, {"Oslo": oslo}, groups=groups, progress=False)
        assert ensembles()["Oslo"][0][0] == 100.5
    with pytest.raises(FoldrunnerError, match=r"1 group.*home1"):
        run.test(predict, {"Oslo": [*oslo, hospital("home", 200)[0]]}, groups=site_and_id)
    with pytest.raises(FoldrunnerError, match="1 group"):
        run.test(predict, {"Oslo": oslo}, groups={"Oslo": [*"abcdefg", 3]})
