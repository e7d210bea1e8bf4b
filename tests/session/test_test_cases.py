"""Test cases that are corrected, dropped or misspelt between two calls."""

from pathlib import Path

import pytest

from foldrunner import FoldrunnerError, FoldrunnerWarning, run_folds

pytestmark = pytest.mark.filterwarnings("error::foldrunner.FoldrunnerWarning")
QUICK = {"cv": 2, "maximize": "dice", "start_method": "forkserver", "progress": False, "out": "run"}


def score(trial):
    return {"dice": len(trial.val)}


def cases(*numbers, **columns):
    for number in numbers:
        Path(f"{number}.nii").touch()
    return [{"image": f"{number}.nii", "patient": f"P{number}", **columns} for number in numbers]


@pytest.mark.parametrize("is_marked", [False, True])
@pytest.mark.parametrize(("corrected", "attempts"), [("9.nii", [1, 1, 2]), ("1.nii", [2, 2, 2])])
def test_a_corrected_test_file_reruns_the_refit_alone(is_marked, corrected, attempts):
    data, test = cases(1, 2, 3, 4, split="train"), cases(8, 9, split="test")
    if is_marked:
        data, test = test + data, True
    run_folds(score, data, test=test, **QUICK)
    Path(corrected).write_text("corrected")
    with pytest.warns(FoldrunnerWarning, match="2 refits"):
        run = run_folds(score, data, test=test, on_change="rerun", **QUICK)
    assert run.trials()["attempts"].tolist() == attempts


def test_a_second_refit_is_warned_of_only_if_it_shares_test_cases():
    data, first, other = cases(1, 2, 3, 4), cases(5, 6, 7), cases(8, 9)
    run_folds(score, data, test=first, **QUICK)
    run_folds(score, data, test=other, **QUICK)
    with pytest.warns(FoldrunnerWarning, match="2 refits were scored on these test cases, or on some"):
        run_folds(score, data, test=first[:2], **QUICK)


def test_a_group_that_the_test_cases_spell_otherwise_is_refused():
    with pytest.raises(FoldrunnerError, match="'P1'"):
        run_folds(score, cases(1, 2, 3, 4), groups="patient", test=cases(9, patient="p1"), **QUICK)
