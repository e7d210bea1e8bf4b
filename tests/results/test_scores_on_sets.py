"""External sets in the pooled scores and the report."""

import re

import numpy as np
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
