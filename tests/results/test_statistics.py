import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import make_moons
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score
from sklearn.svm import SVC
from support.stored import scored

from foldrunner import FoldrunnerError, FoldrunnerWarning
from foldrunner.results import view
from foldrunner.results.statistics import holm


def corrected_t(differences, ratio):
    return np.mean(differences) / math.sqrt(np.var(differences, ddof=1) * (1 / len(differences) + ratio))


def test_the_figures_of_scikit_learns_example():
    features, classes = make_moons(100, noise=0.352, random_state=1)
    cv = RepeatedStratifiedKFold(n_splits=10, n_repeats=10, random_state=0)
    scores = {k: cross_val_score(SVC(kernel=k), features, classes, cv=cv, scoring="roc_auc") for k in ("rbf", "linear")}
    run = scored(scores, repeats=10, sizes=(90, 10)).run

    assert run.summary()["mean"].tolist() == pytest.approx([0.94, 0.93], abs=5e-5)
    row = run.compare("score").iloc[0]
    assert row[["n", "difference", "t", "p", "p_holm"]].tolist() == pytest.approx(
        [100, 0.01, 0.7503, 0.4548, 0.4548], abs=5e-5
    )
    assert row[["a", "b"]].tolist() == run.summary()["config"].tolist()
    assert row[["a_params", "b_params"]].tolist() == ["model=rbf", "model=linear"]


@pytest.mark.parametrize(("sizes", "ratio"), [((70, 30), 30 / 70), ((None, None), 1 / 2)])
def test_the_interval_counts_done_trials_and_corrects_for_overlap(sizes, ratio):
    values = [0.7, 0.9, 0.6, 0.85, 0.8]
    with pytest.warns(FoldrunnerWarning, match="1 of 6"):
        row = scored({"a": [*values, None]}, repeats=2, sizes=sizes).run.summary().iloc[0]
    std = np.std(values, ddof=1)
    interval = stats.t.interval(0.95, 4, np.mean(values), std * math.sqrt(1 / 5 + ratio))
    assert row[["std", "ci_low", "ci_high", "done", "planned"]].tolist() == pytest.approx([std, *interval, 5, 6])


def test_pairs_use_the_splits_done_in_both():
    run = scored({"a": [5, 7, None, 9], "b": [4, 5, 1, 5], "c": [None, None, 3, 1], "d": [None, None, 1, None]}).run
    with pytest.warns(FoldrunnerWarning, match="6 of 16"):
        table = run.compare("score")
    assert table["n"].tolist() == [3, 1, 0, 2, 1, 1]
    t = corrected_t([1, 2, 4], 1 / 3)
    assert table.loc[0, ["t", "p"]].tolist() == pytest.approx([t, 2 * stats.t.sf(t, 2)])
    assert table.loc[1, "difference"] == 8
    assert table["p_holm"].notna().tolist() == [True, False, False, True, False, False]
    assert table.loc[0, "p_holm"] == pytest.approx(2 * table.loc[0, "p"])


def test_holm_steps_down_and_never_decreases():
    adjusted = holm(np.array([0.04, 0.01, np.nan, 0.7, 0.011, 0.6]))
    assert adjusted.tolist() == pytest.approx([0.12, 0.05, np.nan, 1, 0.05, 1], nan_ok=True)


def test_differences_without_spread_or_without_a_number():
    run = scored({"a": [1, 2, 3], "same": [1, 2, 3], "above": [2, 3, 4], "broken": [1, math.nan, math.inf]}).run
    with pytest.warns(FoldrunnerWarning, match="model=.?broken"):
        table = run.compare("score")
    assert table["difference"][:2].tolist() == [0, -1]
    assert table[["t", "p", "p_holm"]].isna().all(axis=None)


@pytest.mark.parametrize("keep", [float, np.float32, lambda score: round(score, 4)])
def test_one_more_case_on_every_fold_is_no_proof_however_the_scores_were_rounded(keep):
    right = np.array([6, 8, 7, 10])
    run = scored({name: [keep(score) for score in (right + extra) / 13] for name, extra in (("a", 1), ("b", 0))}).run
    (row,) = run.compare("score").to_dict("records")
    assert row["difference"] == pytest.approx(1 / 13, abs=1e-4) and math.isnan(row["p"])


def test_scores_without_spread_have_no_interval_and_a_small_spread_has_one():
    summary = scored({"flat": [0.3, 0.1 + 0.2, 0.3], "close": [1e9, 1e9 + 1, 1e9 + 2]}).run.summary()
    assert summary["std"].tolist() == [0, 1] and summary["ci_low"].isna().tolist() == [True, False]
    assert ["spread" in note for note in summary["ci_note"]] == [True, False]


FIGURES = ["mean", "std", "ci_low", "ci_high"]


def test_copies_of_a_repeat_count_once():
    scores = {"a": [0.7, 0.74, 0.79], "b": [0.6, 0.7, 0.65]}
    once = scored(scores, path="once").run
    copies = scored({name: values * 4 for name, values in scores.items()}, repeats=4).run
    assert copies.summary()[FIGURES].values == pytest.approx(once.summary()[FIGURES].values)
    assert copies.compare("score")[["n", "p"]].values == pytest.approx(once.compare("score")[["n", "p"]].values)


def test_seeds_on_the_same_splits_are_averaged_first():
    seeds = np.random.default_rng(0).normal(0.8, 0.05, (2, 3, 4))  # configs, seeds, folds
    stored = scored(dict(zip("ab", seeds.reshape(2, -1), strict=True)), repeats=3, sizes=(30, 10))
    as_new_splits = stored.run.compare("score")
    fixed = [replace(split, digest=str(split.fold)) for split in stored.splits]
    stored.folder.write_manifest(replace(stored.folder.manifest(), splits=fixed))
    means = scored(dict(zip("ab", seeds.mean(axis=1), strict=True)), sizes=(30, 10), path="means").run
    assert stored.run.summary()[FIGURES].values == pytest.approx(means.summary()[FIGURES].values)
    assert stored.run.compare("score")[["n", "p"]].values == pytest.approx(means.compare("score")[["n", "p"]].values)
    assert as_new_splits["n"].tolist() == [12]


def test_one_config_has_no_pairs_and_one_split_no_interval():
    run = scored({"a": [0.5]}).run
    assert run.compare("score").empty and "p_holm" in run.compare("score")
    assert run.summary().loc[0, "mean"] == 0.5
    assert run.summary()[["std", "ci_low", "ci_high"]].isna().all(axis=None)
    with pytest.raises(FoldrunnerError, match=r"'scores'.*'score'"):
        run.compare("scores")


def test_configs_need_not_have_the_same_splits(monkeypatch):
    run = scored({"a": [9, 1, 2, 4], "b": [1, 3, 3, 8]}).run
    read = view.read_states
    monkeypatch.setattr(view, "read_states", lambda *given, **named: read(*given, **named)[1:])

    summary = run.summary()
    assert summary["planned"].tolist() == [3, 4]
    half = stats.t.ppf(0.975, 2) * np.std([1, 2, 4], ddof=1) * math.sqrt(1 / 3 + 1 / 2)
    assert summary.loc[0, "ci_high"] == pytest.approx(7 / 3 + half)
    assert run.compare("score").loc[0, "t"] == pytest.approx(corrected_t([-2, -1, -4], 1 / 2))
