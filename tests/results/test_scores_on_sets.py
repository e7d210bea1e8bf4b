"""External sets in the pooled scores and the report."""

import re

import numpy as np
import pandas as pd
import pytest

from foldrunner import FoldrunnerWarning, run_folds
from foldrunner.errors import ArgumentError

pytestmark = pytest.mark.filterwarnings("error::foldrunner.errors.FoldrunnerWarning")
QUICK = {"start_method": "forkserver", "progress": False}


def score_cases(trial):
    trial.save_predictions([{"dice": case["size"] * trial.params["gain"] / 1000} for case in trial.val])
    return {"dice": trial.params["gain"]}


def mean_error(truth, saved):
    return np.mean(saved["dice"] - truth)


def test_a_set_with_columns_of_its_own():
    home = [{"size": size, "truth": 0, "site": "AB"[size % 2]} for size in range(24)]
    run = run_folds(score_cases, home, cv=2, params={"gain": [1, 2]}, out="run", **QUICK)
    run.test(score_cases, {"R&D": [{"size": size, "outcome": 1} for size in range(100, 112)]}, per="config", **QUICK)

    table = run.pooled_score("dice", by="site", baseline={"gain": 1}).query("`params.gain` == 2")
    assert table[["test", "site"]].fillna("-").values.tolist() == [["-", "A"], ["-", "B"], ["R&D", "-"]]
    assert table["difference"].tolist() == pytest.approx([0.011, 0.012, 0.1055])

    with pytest.raises(ArgumentError, match=r"R&D.*'truth'"):
        run.pooled_score(mean_error, target="truth")
    table = run.pooled_score(mean_error, target={None: "truth", "R&D": "outcome"})
    assert table["value"][:2].tolist() == pytest.approx([0.0115, 0.1055 - 1])
    with pytest.warns(FoldrunnerWarning, match="R&D"):
        assert run.pooled_score(mean_error, target=[0] * 24)["test"].isna().all()

    differences = (run.dir / "report.html").read_text().partition("difference from gain=1")[2].partition("<h2")[0]
    assert re.findall(r"R&amp;D|(?<=<b>)[\d.]+", differences) == ["0.0115", "R&amp;D", "0.1055"]


HOME = [{"size": size, "truth": 0, "site": "A"} for size in range(24)]
OSLO = [{"size": size, "truth": 1, "site": "Oslo"} for size in range(100, 112)]


def study(out="run", **options):
    return run_folds(score_cases, HOME, cv=2, params={"gain": 1}, out=out, **options, **QUICK)


def test_scores_are_taken_back_only_by_the_trainings_that_they_came_from():
    run = study().test(score_cases, {"Oslo": OSLO}, per="config", **QUICK)
    run.pooled_score("dice").to_csv("scores.csv", index=False)
    scores = pd.read_csv("scores.csv")
    assert "0.1055" in study().export(scores=scores[::-1])
    other = study("other")
    for use in (other.export, other.write_report):
        with pytest.raises(ArgumentError, match="another run"):
            use(scores=scores[:1])

    run.test(score_cases, {"Oslo": OSLO[1:]}, per="config", **QUICK)
    assert "0.0115" in run.export(scores=scores[:1])
    with pytest.raises(ArgumentError, match="gain=1"):
        run.export(scores=scores)
    with pytest.raises(ArgumentError, match="gain=1"):
        study(repeats=2).export(scores=scores[:1], layout="methods")


def test_no_set_goes_missing_unexplained():
    lyon = [{"size": size, "outcome": 2} for size in range(200, 212)]
    run = study().test(score_cases, {"Oslo": OSLO, "Lyon": lyon}, per="config", **QUICK)
    table = run.pooled_score(mean_error, target={None: "truth", "Lyon": "outcome"})
    assert table["value"].tolist() == pytest.approx([0.0115, 0.1055 - 1, 0.2055 - 2])
    assert len(run.pooled_score(mean_error, target={None: "truth", "Lyon": None})) == 2
    with pytest.warns(FoldrunnerWarning, match="Oslo"):
        run.pooled_score(mean_error, target={"Lyon": "outcome"})
    assert "| Oslo (n = 12) |" in run.export(scores=run.pooled_score("dice", by="site"), layout="wide")

    study(rerun="all")
    with pytest.warns(FoldrunnerWarning, match="trained again"):
        text = run.export(scores=run.pooled_score("dice"), layout="wide")
    assert "| Oslo | Lyon |" in text and "missing" in text and "spread" not in text
