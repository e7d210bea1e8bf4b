"""A winner is named only among configs that ran what their rows say, and a test score only if nothing chose it."""

import warnings
from dataclasses import replace
from pathlib import Path

import pytest
from support.stored import StoredRun

from foldrunner import FoldrunnerError, FoldrunnerWarning, run_folds
from foldrunner.core.store.records import Selection, SplitInfo
from foldrunner.search.unread import swept_in_vain

QUICK = {"start_method": "forkserver", "progress": False, "out": "run"}
BY_DICE = Selection("dice", "max")


@pytest.mark.filterwarnings("ignore::foldrunner.errors.FoldrunnerWarning")
def test_rows_are_named_by_what_ran_and_a_mean_over_two_settings_does_not_compete():
    stored = StoredRun([{"patch": size} for size in (96, 128, 160)], folds=2, selection=BY_DICE)
    small = {"patch": 32, "amp": True}
    for config, (dice, overrides) in enumerate([(0.7, [{}, {}]), (0.9, [{}, small]), (0.8, [small, small])]):
        for fold in range(2):
            stored.attempt(config, fold, metrics={"dice": dice + fold / 100}, overrides=overrides[fold])
    assert stored.run.best().params == small
    names = [line.split("|")[1].split("(")[0].strip() for line in stored.run.export("markdown").splitlines()[2:5]]
    assert names == ["patch=32 amp=True", "patch=96", "patch=128 or 32 amp=default or True"]

    manifest = stored.folder.manifest()
    stored.folder.write_manifest(replace(manifest, configs=manifest.configs[1:2]))
    with pytest.raises(FoldrunnerError, match="128 or 32"):
        stored.run.best()


@pytest.mark.parametrize(
    ("grid", "unread", "found"),
    [
        ([{"lr": 1}, {"lr": 2}], [["lr"], ["lr"]], ["lr"]),
        ([{"lr": 1, "n": 1}, {"lr": 2, "n": 1}, {"lr": 1, "n": 2}], [["lr"]] * 3, ["lr"]),
        ([{}, {"lr": 2}], [[], ["lr"]], ["lr"]),
        ([{"lr": 1, "note": "a"}, {"lr": 2, "note": "b"}], [["note"], ["note"]], []),
        ([{"m": "mean", "d": 1}, {"m": "mean", "d": 2}, {"m": "tree", "d": 1}], [["d"], ["d"], []], []),
        ([{"m": "mean", "d": 1}, {"m": "mean", "d": 2}, {"m": "tree", "d": 1}], [["d"], ["d"]], []),
    ],
)
def test_a_parameter_is_swept_in_vain_if_no_config_reads_it(grid, unread, found):
    assert swept_in_vain(dict(enumerate(grid)), dict(enumerate(unread))) == found


def test_no_winner_is_named_over_a_parameter_that_nobody_read():
    stored = StoredRun([{"rate": 1}, {"rate": 2}], folds=3, selection=BY_DICE)
    for config in range(2):
        for fold in range(3):
            stored.attempt(config, fold, metrics={"dice": config + fold * config / 100}, unread_params=["rate"])
    with pytest.raises(FoldrunnerError, match="'rate'"):
        stored.run.best()
    with pytest.warns(FoldrunnerWarning, match="'rate'"):
        assert stored.run.summary()["mean"].tolist() == pytest.approx([0, 1.01])
    assert "**" not in stored.run.export("markdown", layout="wide") and not stored.run.ok
    assert ">rank<" not in stored.run.write_report().read_text()


def refitted(curve, result, folds=(), objective="dice", name="dice"):
    """`folds` has the curve of each, whose best it returns. A curve is a list of values, or of steps and values."""
    refit = SplitInfo(0, 2, 0, 8, 2, "digest", "refit")
    stored = StoredRun([{}], folds=2, sizes=(4, 4))
    mode = objective and "max"
    selection = Selection(objective, mode, refit=refit, chosen={"cv": stored.configs[0].id})
    stored.folder.write_manifest(replace(stored.folder.manifest(), selection=selection))
    stored.splits.append(refit)
    for split, values in enumerate([*(folds or [[0.1, 0.4, 0.3]] * 2), curve]):
        points = [one if isinstance(one, tuple) else (step, one) for step, one in enumerate(values)]
        score = result if split == 2 else max(value for _, value in points)
        stored.attempt(0, split, metrics={"dice": score}, reports=[(step, {name: value}) for step, value in points])
    return stored.run


@pytest.mark.parametrize(
    ("curve", "given"),
    [
        ([0.5, 0.9, 0.7], {}),
        ([0.5, 0.9, 0.7], {"objective": None}),
        ([0.5, 0.9, 0.7], {"name": "val/f1"}),
        ([0.5, 0.9, 0.7, (1, 0.9)], {}),
        ([0.5, 0.9, 0.7, 0.9], {"folds": [[0.1, 0.4, 0.3, 0.4], [0.5, 0.2, 0.3, 0.5]]}),
    ],
)
@pytest.mark.filterwarnings("ignore:Means leave out")
def test_the_best_epoch_on_the_test_cases_is_no_test_score(curve, given):
    run = refitted(curve, 0.9, **given)
    with pytest.raises(FoldrunnerError, match=r"best of \d reports.*0\.7000") as refused:
        run.final()
    refit = run.trials().iloc[-1]
    assert refit["dir"] in str(refused.value) and Path(refit["dir"]).is_dir()
    assert refit.isna()["metrics.dice"] and not run.ok and "0.9000" not in run.write_report().read_text()


@pytest.mark.parametrize(
    ("curve", "result", "given"),
    [
        ([0.5, 0.9, 0.7], 0.7, {}),
        ([0.5, 0.7, 0.9], 0.9, {}),
        ([0.5, 0.9, 0.7, 0.9], 0.9, {}),
        ([0.9, 0.7, 0.5], 0.9, {"name": "train_loss", "objective": None}),
    ],
)
@pytest.mark.filterwarnings("error::foldrunner.errors.FoldrunnerWarning")
def test_the_score_that_the_training_ended_with_is_one(curve, result, given):
    assert refitted(curve, result, **given).final().metrics == {"dice": result}


def cached(trial):
    path = Path(f"cache{trial.fold}.txt")
    size = trial.params["size"]
    if not path.exists():
        path.write_text(str(size))
    return float(path.read_text()) + trial.fold + trial.params["gain"] * size


@pytest.mark.parametrize(("gain", "is_told"), [(0, True), (1, False)])
def test_configs_with_one_cache_and_one_score_are_told_of_where_they_are_ranked(gain, is_told):
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        run = run_folds(cached, cv=2, params={"size": [4, 8], "gain": gain}, n_jobs=1, **QUICK)
        run.best("score", mode="max")
    assert ["size=8 read cache0.txt" in str(one.message) for one in told] == [True, True] * is_told
    assert ("cache0.txt" in run.write_report().read_text()) == is_told
