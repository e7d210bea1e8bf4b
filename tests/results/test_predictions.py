import math
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.naive_bayes import GaussianNB
from support.stored import StoredRun

from foldrunner import FoldrunnerError, FoldrunnerWarning, load_run, run_folds
from foldrunner.core.trial import prediction_values
from foldrunner.errors import FolderError


def save_predictions(folder, values, indices):
    prediction_values.save_predictions(folder, values, indices, lambda: range(4))


@pytest.fixture
def stored():
    return StoredRun([{}], folds=2, sizes=(2, 2))


def round_trip(stored, values):
    """Of two values, saved by both folds."""
    for fold in range(2):
        save_predictions(stored.attempt(0, fold, metrics={"score": 1}).trial, values, [fold, fold + 2])
    return stored.run.predictions()["prediction"].tolist()[::2]


def test_they_equal_cross_val_predict():
    random = np.random.default_rng(0)
    features, classes = random.normal(size=(21, 3)), np.arange(21) % 3

    def train(trial):
        model = GaussianNB().fit(trial.train, classes[trial.train_indices])
        trial.save_predictions(model.predict_proba(trial.val))
        return 0

    table = run_folds(train, features, cv=2, seed=3, n_jobs=2).predictions()
    cv = KFold(2, shuffle=True, random_state=3)
    expected = cross_val_predict(GaussianNB(), features, classes, cv=cv, method="predict_proba")
    assert table["index"].tolist() == list(range(21))
    np.testing.assert_array_equal(np.stack(table["prediction"]), expected)
    assert table.query("fold == 1")["index"].tolist() == list(cv.split(features))[1][1].tolist()


def test_a_plain_trial_needs_no_numpy_and_a_rerun_sets_its_predictions_aside(project, monkeypatch):
    body = """
        import sys
        def train(trial):
            values = [case * 10 for case in trial.val]
            if trial.attempt == 1:
                trial.save_predictions(iter(values))
            return int("numpy" in sys.modules)
    """
    project.write("plain.py", body)
    monkeypatch.syspath_prepend(project.path)
    run = run_folds("plain:train", range(4), cv=2, repeats=2, out="run", n_jobs=2)
    assert run.predictions()[["repeat", "prediction"]].values.tolist() == [
        [r, i * 10] for r in (0, 1) for i in range(4)
    ]
    assert run.predictions()["prediction"].dtype == np.int64
    assert project.column("metrics.score") == [0] * 4

    run_folds("plain:train", range(4), cv=2, repeats=2, out="run", rerun=project.column("trial")[-1:])
    with pytest.warns(FoldrunnerWarning, match="repeat 1.*2 of 4 cases.*fold 1"):
        assert len(run.predictions()) == 6


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.array([0.5, -np.inf], np.float32), [0.5, -math.inf]),
        (np.array(["007", "cat"]), ["007", "cat"]),
        ([None, [2**60 + 1]], [None, [2**60 + 1]]),
        (pd.Series([True, False]), [True, False]),
        (pd.DataFrame({"dice": [0.1, 0.2]}), [{"dice": 0.1}, {"dice": 0.2}]),
        ([{"array": 0, 1: (np.int8(2),)}, {"file": "x"}], [{"array": 0, 1: [2]}, {"file": "x"}]),
    ],
)
def test_values_come_back_as_given(stored, values, expected):
    assert round_trip(stored, values) == expected


def test_arrays_keep_their_type_and_shape(stored):
    arrays = [np.arange(24, dtype=np.uint8).reshape(2, 3, 4).T, np.array([[np.nan, 1]], ">f2")]
    for back, given in zip(round_trip(stored, arrays), arrays, strict=True):
        np.testing.assert_array_equal(back, given, strict=True)


def test_paths_inside_the_trial_move_with_the_run(stored):
    trial = stored.attempt(0, 0, metrics={"score": 1}).trial
    (trial.work / "mask.nii").write_text("mask")
    save_predictions(trial, [trial.work / "mask.nii", Path("outside.nii")] * 2, [0, 1, 2, 3])
    shutil.move("run", "moved")
    with pytest.warns(FoldrunnerWarning, match="1 of 2"):
        inside, outside, *_ = load_run("moved").predictions()["prediction"]
    assert Path(inside).read_text() == "mask"
    assert outside == str(Path("outside.nii").absolute())


@pytest.mark.parametrize(
    ("values", "indices", "message"),
    [
        ([1, 2, 3], [0, 1], "3 values.* 2 "),
        ({"a": 1, "b": 2}, [0, 1], "dict"),
        ("ab", [0, 1], r"\bstr\b"),
        (np.array(1.0), [0], "ndarray"),
        (np.array([object()]), [0], "object"),
        ([{(1, 2): 3}], [0], "keys"),
        ([1], None, "no data"),
    ],
)
def test_what_is_not_a_value_per_case_is_refused(stored, values, indices, message):
    trial = stored.attempt(0, 0).trial
    with pytest.raises(FoldrunnerError, match=message):
        save_predictions(trial, values, indices)
    assert not list(trial.work.iterdir())


def test_coverage_is_checked(stored):
    save_predictions(stored.attempt(0, 0, "error").trial, [1, 1], [0, 1])
    with pytest.warns(FoldrunnerWarning), pytest.raises(FoldrunnerError, match="save_predictions"):
        stored.run.predictions()
    save_predictions(stored.attempt(0, 1, metrics={"score": 1}).trial, [2, 2], [1, 2])
    with pytest.warns(FoldrunnerWarning) as told:
        assert stored.run.predictions()["prediction"].tolist() == [2, 2]
    assert "(fold 0: error): 0, 3" in str(told[-1].message)
    stored.attempt(0, 0, metrics={"score": 1})
    with pytest.warns(FoldrunnerWarning, match=r"1 of 4 cases.*several.*: 1") as told:
        stored.run.predictions()
    assert "none" not in str(told[0].message)  # no split validates case 3, as with a single validation set


@pytest.mark.parametrize(
    "damage", [lambda sound: sound[:-1], lambda sound: sound.replace(b"<f8", b"|O8"), lambda _: pickle.dumps([1, 2])]
)
def test_a_damaged_file_is_named(stored, damage):
    round_trip(stored, np.ones((2, 2)))
    path = stored.folder.trial(stored.run.trials()["trial"][0]).predictions_file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(FolderError, match=r"predictions\.foldrunner"):
        stored.run.predictions()
