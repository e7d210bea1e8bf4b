import json
import random
import re

import pandas as pd
import pytest
from sklearn.model_selection import KFold, TimeSeriesSplit

from foldrunner import FoldrunnerWarning
from foldrunner.core.options.run_options import Splitting
from foldrunner.errors import DataError
from foldrunner.session.plan import make_plan, split_data

pytestmark = pytest.mark.filterwarnings("error::foldrunner.FoldrunnerWarning")

CASES = [{"image": f"{n}.nii.gz", "patient": f"P{n % 4}", "kind": "ab"[n // 4]} for n in range(8)]


def audit(data, **options):
    return make_plan("support.slurm_trials:seeded", data, Splitting(**options)).audit


def refused(data, **options):
    with pytest.raises(DataError, match="allow_leakage=True") as caught:
        audit(data, **options)
    return str(caught.value)


def test_clean_input_has_only_a_balance():
    row = {"repeat": 0, "train": 4, "val": 4, "train_groups": 2, "val_groups": 2, "val_classes": {"a": 2, "b": 2}}
    made = audit(CASES, cv=2, groups="patient", stratify="kind")
    assert (made["warnings"], made["leaks"]) == ([], [])
    assert json.loads(json.dumps(made))["balance"] == [row | {"fold": n} for n in (0, 1)]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (range(3), {"cv": [([0, 1], [1, 2]), ([1], [0])]}, "Fold 0 has 1 case on both.*case 1"),
        (CASES, {"cv": KFold(2), "groups": "patient"}, "4 groups on both.*'P0', 'P1', 'P2', and 1 more"),
        (range(2), {"cv": KFold(2), "groups": [7, "7"]}, "1 group on both"),
        (["a.nii", "./a.nii"], {"cv": 2}, "'a.nii'.*case 0, case 1"),
        ([{"image": ["a.nii", "b.nii"], "fold": n} for n in (0, 1)], {}, r"a\.nii \+ b\.nii"),
        (pd.DataFrame({"scan": ["a.nii", "a.nii"], "fold": [0, 1]}), {}, "'a.nii'"),
    ],
)
def test_leak_is_an_error_unless_allowed(data, options, message):
    with pytest.raises(DataError, match=message + ".*allow_leakage=True"):
        audit(data, **options)
    with pytest.warns(FoldrunnerWarning, match="inflated"):
        stored = audit(data, allow_leakage=True, **options)
    assert "on both" in stored["leaks"][0] and not re.search(r"P0|\.nii", json.dumps(stored))


def test_equal_measurements_and_a_shared_atlas_are_no_leak():
    assert audit([{"x": 1}] * 4, cv=2)["leaks"] == []
    assert audit([{"scan": f"{n}.nii", "atlas": "mni.nii"} for n in range(4)], cv=2)["leaks"] == []


def test_cases_that_only_train_and_a_rare_class_are_healthy():
    assert audit(range(8), cv=TimeSeriesSplit(3))["leaks"] == []
    balance = audit(range(9), cv=3, stratify=["common"] * 8 + ["rare"])["balance"]
    assert sorted(row["val_classes"]["rare"] for row in balance) == [0, 0, 1]


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        (["./1.nii.gz", "9.nii.gz"], r"1 case.*1\.nii\.gz"),
        ([{"image": "9.nii.gz", "patient": "P2"}], "1 group.*'P2'"),
    ],
)
def test_test_cases_in_training(tmp_path, tests, message):
    (tmp_path / "list.json").write_text(json.dumps({"training": CASES, "testing": tests}))
    assert re.search(message, refused(tmp_path / "list.json", cv=2, groups="patient"))


@pytest.mark.parametrize("name", ["patient", "PatientID", "participant_id", "Subject No.", "mrn"])
def test_unused_patient_column(name):
    cases = [{name: n % 4} for n in range(8)]
    assert f"groups={name!r}" in refused(cases, cv=KFold(2))
    assert f"groups={name!r}" in refused(cases, cv=KFold(2), groups=range(8))
    assert audit(cases, cv=2, groups=lambda case: case[name])["warnings"] == []


@pytest.mark.parametrize("cv", [None, 2, KFold(2), [([0, 2], [1]), ([1, 2], [0])]], ids=str)
def test_cases_marked_as_test_are_in_no_split(cv):
    cases = [{"split": side, "fold": n % 2} for n, side in enumerate(["train", "train", "Test"])]
    sides = split_data(cases, Splitting(cv=cv)).division.sides
    assert sorted((*train, *val) for train, val in sides) == [(0, 1), (1, 0)]


def test_given_splits_that_take_turns_with_the_test_cases_are_refused():
    cases = [{"split": side} for side in ("train", "train", "test", "test")]
    assert "case 2, case 3" in refused(cases, cv=list(KFold(2).split(cases)))
    assert audit(cases, cv=[([0, 1], [2, 3])])["leaks"] == []


def test_other_columns_and_unknown_patients_may_cross_folds():
    assert audit([{"patient_age": 50, "site": "A", "patient": None}] * 4, cv=2)["warnings"] == []


@pytest.mark.parametrize("groups", [["P1", "p1 "], ["007", 7]])
def test_group_spelt_in_two_ways(groups):
    text = refused(range(2), cv=2, groups=groups)
    assert all(repr(str(group)) in text for group in groups)


def test_audit_stays_small():
    count = 1500
    cv = [(range(count), [n]) for n in range(count)]
    made = split_data(
        range(count), Splitting(cv=cv, stratify=[f"c{n}" for n in range(count)], allow_leakage=True)
    ).audit
    assert (len(made["leaks"]), len(made["balance"]), len(made["balance"][0]["val_classes"])) == (21, 1000, 20)
    assert len(json.dumps(made)) < 500_000


@pytest.mark.parametrize("seed", range(40))
def test_random_splits_leak_exactly_when_a_group_is_on_both_sides(seed):
    rng = random.Random(seed)
    groups = [rng.randrange(15) for _ in range(20)]
    cv = [(rng.sample(range(20), 4), rng.sample(range(20), 2)) for _ in range(4)]
    leaking = [n for n, (train, val) in enumerate(cv) if {groups[i] for i in train} & {groups[i] for i in val}]
    leaks = split_data(range(20), Splitting(cv=cv, groups=groups, allow_leakage=True)).audit["leaks"]
    assert [int(leak.split()[1]) for leak in leaks] == leaking
