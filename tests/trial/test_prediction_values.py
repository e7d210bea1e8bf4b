"""Each prediction lands on its own case, and no save loses an earlier one's values."""

import numpy as np
import pandas as pd
import pytest

from foldrunner import run_folds
from foldrunner.core.store.attempts import TrialFolder
from foldrunner.core.store.predictions import read_predictions
from foldrunner.core.trial.prediction_values import PredictionError, save_predictions

TABLE = pd.DataFrame({"id": list("fedcba"), "size": [9, 8, 7, 6, 5, 4]}, index=[15, 11, 13, 10, 14, 12])
INDICES = [1, 2, 4, 5]
VAL = TABLE.iloc[INDICES]
SIZES = [8, 7, 5, 4]
NEW = VAL.reset_index(drop=True)


@pytest.fixture
def saved(tmp_path):
    folder = TrialFolder(tmp_path)
    folder.work.mkdir()

    def save(values, data=TABLE, indices=INDICES):
        save_predictions(folder, values, indices, lambda: data)
        return read_predictions(folder, np.asarray)[1]

    return save


IN_ANY_DATA = {
    "new": NEW["size"],
    "new, then sorted": NEW["size"].sort_values(),
    "joined batches": pd.concat([pd.Series(SIZES[:3]), pd.Series(SIZES[3:])]),
    "grouped by a column": VAL.groupby("id")["size"].max(),
}


@pytest.mark.parametrize("data", [TABLE, TABLE.to_dict("records")], ids=["table", "list"])
@pytest.mark.parametrize("way", IN_ANY_DATA)
def test_pandas_values_land_on_their_cases(saved, way, data):
    assert saved(IN_ANY_DATA[way], data) == SIZES
    assert saved(IN_ANY_DATA[way].to_frame("p"), data) == [{"p": size} for size in SIZES]


def test_labels_are_the_tables_or_else_positions_in_the_data(saved):
    assert saved(VAL["size"].sort_values()) == SIZES
    assert saved(pd.Series(SIZES, INDICES).sort_values(), np.zeros((6, 2))) == SIZES
    assert saved(pd.Series(SIZES), np.zeros((6, 2)), [1, 0, 3, 2]) == SIZES


@pytest.mark.parametrize(
    ("values", "data"),
    [
        pytest.param(pd.Series(SIZES, list("wxyz")), TABLE, id="unknown labels"),
        pytest.param(TABLE["size"][:4], TABLE, id="other cases"),
        pytest.param(pd.Series(SIZES), TABLE.set_axis([9, 3, 2, 8, 1, 0]), id="new, or sorted by label"),
    ],
)
def test_an_index_that_does_not_tell_the_cases_is_refused(saved, values, data):
    with pytest.raises(PredictionError, match="index"):
        saved(values, data)


def test_a_later_save_may_replace_and_add_but_not_drop(saved):
    saved([{"dice": 1, n: 0} for n in range(4)])
    assert saved([{"dice": 2, "hd95": 3}] * 4)[0] == {"dice": 2, "hd95": 3}
    for values in ([{"hd95": 4}] * 4, SIZES):
        with pytest.raises(PredictionError, match="'dice'"):
            saved(values)


def save_sorted(trial):
    trial.save_predictions(trial.val["size"].sort_values())
    return 1


def test_a_trial_aligns_with_its_own_cases():
    run = run_folds(save_sorted, TABLE, cv=2, progress=False)
    assert run.predictions().sort_values("index")["prediction"].tolist() == TABLE["size"].tolist()
