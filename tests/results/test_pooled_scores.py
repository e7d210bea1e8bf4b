import json
import os
import shutil
import stat
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import LeaveOneGroupOut, StratifiedKFold, cross_val_predict
from support.predicted import predicted

from foldrunner import FoldrunnerWarning, run_folds
from foldrunner.errors import ArgumentError, FoldrunnerError
from foldrunner.results import bootstrap

pytestmark = pytest.mark.filterwarnings("error::foldrunner.errors.FoldrunnerWarning")

FIGURES = ["value", "ci_low", "ci_high"]
QUICK = {"start_method": "forkserver", "progress": False, "out": "run"}


def classify(trial):
    model = LogisticRegression().fit(trial.train[["a", "b"]], trial.train["label"])
    features = trial.val[["a", "b"]]
    guesses = model.predict(features)
    risks = model.predict_proba(features)[:, 1]
    trial.save_predictions(pd.DataFrame({"risk": risks, "guess": guesses, "right": guesses == trial.val["label"]}))
    return model.score(features, trial.val["label"])


def test_a_real_run_agrees_with_scikit_learn_on_cross_val_predict():
    X, y = make_classification(91, n_features=2, n_redundant=0, flip_y=0.3, random_state=0)
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "label": np.array(["benign", "tumour"])[y]})
    table["site"] = ["Oslo", "Lima", "Pune"] * 30 + ["Oslo"]
    cv = StratifiedKFold(3, shuffle=True, random_state=1)
    run = run_folds(classify, table, cv=cv, stratify="label", **QUICK)
    guesses = cross_val_predict(LogisticRegression(), X, table["label"], cv=cv)
    risks = cross_val_predict(LogisticRegression(), X, table["label"], cv=cv, method="predict_proba")[:, 1]

    assert run.pooled_score("right")["value"][0] == pytest.approx(metrics.accuracy_score(table["label"], guesses))
    brier = run.pooled_score(lambda truth, saved: np.mean((truth - saved["risk"]) ** 2), target=y)
    assert brier[["value", "n"]].values.tolist() == [[pytest.approx(metrics.brier_score_loss(y, risks)), 91]]
    by_site = run.pooled_score(lambda truth, saved: np.mean(truth == saved["guess"]), target="label", by="site")
    expected = (table["label"] == guesses).groupby(table["site"]).mean()
    assert by_site.set_index("site")["value"].to_dict() == pytest.approx(expected.to_dict())

    rows = run.predictions()
    assert list(rows.columns[4:8]) == ["prediction", "prediction.risk", "prediction.guess", "prediction.right"]
    assert rows["case.site"].tolist() == table["site"].tolist()
    assert rows["prediction.risk"].tolist() == pytest.approx(risks)


def scipy_interval(statistic, *samples):
    return stats.bootstrap(
        samples, statistic, paired=True, vectorized=False, method="percentile", n_resamples=2000, random_state=0
    ).confidence_interval


def test_the_interval_agrees_with_scipys_bootstrap():
    dice = np.random.default_rng(0).beta(8, 2, 300)
    (row,) = predicted({"a": dice}).run.pooled_score("dice").to_dict("records")
    low, high = scipy_interval(np.mean, dice)
    assert row["value"] == pytest.approx(dice.mean())
    assert (row["ci_low"], row["ci_high"]) == pytest.approx((low, high), abs=0.06 * (high - low))


@pytest.mark.parametrize("metric", [metrics.roc_auc_score, metrics.accuracy_score])
def test_the_quick_ways_give_what_calling_the_metric_gives(metric, monkeypatch):
    for scorer in (bootstrap.Scorer, bootstrap.FunctionScorer):
        monkeypatch.setattr(scorer, "draws", 60)
    generator = np.random.default_rng(1)
    y = generator.integers(0, 2, 60)
    risks = (y + generator.normal(size=(2, 60))).round(1)  # with ties, and two repeats
    saved = risks if metric is metrics.roc_auc_score else (risks > 0.5).astype(int)
    run = predicted({"a": saved, "b": saved[:, ::-1]}, key=None, groups=np.arange(60) // 3).run
    quick, called = run.pooled_score(metric, target=y), run.pooled_score(lambda *both: metric(*both), target=y)
    assert quick[FIGURES].values == pytest.approx(called[FIGURES].values)
    assert quick["value"][0] == pytest.approx(np.mean([metric(y, repeat) for repeat in saved]))


@pytest.mark.parametrize(("patients", "images"), [(200, 1), (30, 10)])
def test_the_interval_covers_the_truth(patients, images):
    """Dice is skewed, and a patient's images share most of their variance. Each study is a column."""
    generator, studies = np.random.default_rng(0), 600
    groups = np.repeat(np.arange(patients), images)
    dice = generator.beta(8, 2, (studies, patients))[:, groups] + generator.normal(0, 0.04, (studies, len(groups)))
    drawn = bootstrap.Bootstrap(bootstrap.MeanScorer(groups, np.zeros_like(groups), list(dice)), seed=0)
    found = map(drawn.interval, range(studies))
    assert np.mean([one.ci_low <= 0.8 <= one.ci_high for one in found]) >= 0.92


def test_whole_groups_are_drawn_and_too_few_give_no_interval():
    groups = np.arange(300) // 10
    dice = np.random.default_rng(0).beta(8, 2, 30)[groups]
    grouped = predicted({"a": dice}, groups=groups).run
    (row,) = grouped.pooled_score("dice").to_dict("records")
    low, high = stats.ttest_1samp(dice[::10], 0).confidence_interval()
    assert (row["ci_low"], row["ci_high"]) == pytest.approx((low, high), abs=0.1 * (high - low))
    assert (row["n"], row["n_groups"]) == (300, 30)
    assert grouped.pooled_score("dice").equals(grouped.pooled_score("dice"))

    parts = grouped.pooled_score("dice", by=pd.Series(np.where(groups < 9, "small", "large"), name="clinic"))
    assert parts.set_index("clinic")["ci_low"].isna().to_dict() == {"large": False, "small": True}


def test_undefined_draws_are_dropped_and_counted():
    y = np.array([1, 1] + [0] * 18)
    run = predicted({"a": np.random.default_rng(0).random(20)}, key=None).run
    (row,) = run.pooled_score(metrics.roc_auc_score, target=y).to_dict("records")
    assert row["dropped_draws"] / 2000 == pytest.approx(0.9**20, abs=0.03) and row["ci_low"] < row["ci_high"]
    with pytest.warns(FoldrunnerWarning, match="'late'"):
        run.pooled_score(metrics.roc_auc_score, target=y, by=["early"] * 10 + ["late"] * 10)


def test_an_incomplete_config_or_a_case_without_a_number_gives_nan_and_says_why():
    dice = np.linspace(0, 1, 20)
    stored = predicted({"a": dice, "b": dice, "c": np.where(dice > 0, dice, np.nan)})
    stored.attempt(1, 0, "error", error="ValueError")
    with pytest.warns(FoldrunnerWarning) as warned:
        scores = stored.run.pooled_score("dice")
    assert scores["value"].isna().tolist() == [False, True, True]
    assert "ValueError" in str(warned[0].message) and "model=c: case 0" in str(warned[1].message)


@pytest.mark.parametrize(
    ("metric", "arguments", "complaint"),
    [
        ("dise", {}, "'dise'.*'dice'"),
        ("dice", {"by": "sight"}, "'sight'"),
        ("dice", {"by": [1, 2]}, "by .*2 values.*12"),
        ("dice", {"target": "site"}, "'dice'.*target"),
        (metrics.accuracy_score, {}, "target"),
        (metrics.roc_auc_score, {"target": [0, 1] * 6}, r"lambda y, p: metric\(y, p\['dice'\]\)"),
        (0.5, {}, "metric.*0.5"),
    ],
)
def test_mistakes_are_named(metric, arguments, complaint):
    run = predicted({"a": np.ones(12)}, columns={"site": ["A", "B"] * 6}).run
    with pytest.raises(ArgumentError, match=complaint):
        run.pooled_score(metric, **arguments)


def test_the_score_of_the_best_of_equal_configs_loses_its_optimism():
    generator, cases = np.random.default_rng(0), np.arange(100)
    naive, corrected = [], []
    for study in range(100):
        scorer = bootstrap.MeanScorer(cases, np.zeros_like(cases), list(generator.normal(0.8, 0.1, (40, 100))))
        scorer.draws = 300
        naive.append(scorer.plain_scores().max())
        corrected.append(bootstrap.corrected_best(scorer, range(40), 1, study).value)
    assert abs(np.mean(corrected) - 0.8) <= 0.2 * (np.mean(naive) - 0.8)


def test_copies_of_a_case_in_other_repeats_or_its_group_do_not_bring_the_optimism_back():
    losses = np.random.default_rng(0).normal(0.5, 0.1, (40, 50))
    once = predicted(dict(enumerate(losses)), key="loss").run.score_of_best("loss", mode="min")
    copies = {config: np.tile(np.repeat(row, 3), (2, 1)) for config, row in enumerate(losses)}
    copied = predicted(copies, key="loss", groups=np.arange(150) // 3, path="copied").run
    assert once.params == {"model": int(losses.mean(axis=1).argmin())}
    assert once.ci_low < once.value < once.ci_high and once.value > once.naive == pytest.approx(losses.mean(1).min())
    assert copied.score_of_best("loss", mode="min").value == pytest.approx(once.value)


def test_a_clear_winner_keeps_its_score():
    dice = np.random.default_rng(0).normal([[0.5], [0.9], [0.6]], 0.05, (3, 80))
    run = predicted(dict(zip("abc", dice, strict=True))).run
    best = run.score_of_best("dice", mode="max")
    assert best.params == {"model": "b"} and best.value == pytest.approx(best.naive, abs=0.001)
    with pytest.raises(ArgumentError, match="mode"):
        run.score_of_best("dice")


def save_dice(trial):
    trial.save_predictions([{"dice": case["size"] / 100} for case in trial.val])
    return 1


CASES = [{"patient": f"P{number // 2}", "site": "AB"[number // 12], "size": number} for number in range(24)]


def test_a_column_is_found_by_every_spelling_that_groups_takes():
    cases = [{"Hôpital no": number % 2} for number in range(12)]
    typed = "ho\N{COMBINING CIRCUMFLEX ACCENT}pital_no"
    run = run_folds(lambda trial: trial.save_predictions(trial.val_indices) or 1, cases, cv=2, groups=typed, **QUICK)
    table = run.pooled_score(lambda truth, saved: np.mean(saved), target=typed, by=typed)
    assert table["value"].tolist() == [5, 6]


def test_a_folder_without_columns_gains_them_from_the_same_call():
    run = run_folds(save_dice, CASES, cv=2, groups="patient", **QUICK)
    stored = run.dir / "payloads" / "cases.json"
    assert stat.S_IMODE(os.stat(stored).st_mode) == 0o600
    stored.unlink()  # as 0.1.0 left it
    with pytest.raises(ArgumentError, match=r"'site'.*same call"):
        run.pooled_score("dice", by="site")
    with pytest.warns(FoldrunnerWarning, match="interval"):
        assert run.pooled_score("dice")[FIGURES].isna().values.tolist() == [[False, True, True]]
    with pytest.raises(FoldrunnerError, match="groups"):
        run.score_of_best("dice", mode="max")

    run = run_folds(save_dice, CASES, cv=2, groups="patient", **QUICK)
    assert run.trials()["attempts"].tolist() == [1, 1] and run.trials()["fold_name"].isna().all()
    assert run.pooled_score("dice", by="site")["value"].tolist() == pytest.approx([0.055, 0.175])


@pytest.mark.slow
def test_a_fold_is_named_by_its_column_or_the_group_left_out():
    for splitting in ({"cv": "site"}, {"cv": LeaveOneGroupOut(), "groups": "site"}):
        run = run_folds(save_dice, CASES, **splitting, only_folds=0, **QUICK)
        assert run.trials()["fold_name"].tolist() == ["A", "B"]
        with pytest.warns(FoldrunnerWarning, match="only_folds"):
            assert run.pooled_score("dice")["value"].isna().all()
        shutil.rmtree("run")


def test_the_command_line_gives_the_table_by_site(project):
    predicted({"a": np.arange(24) / 100}, columns={"site": ["A"] * 12 + ["B"] * 12})
    rows = json.loads(project.cli("report", "run", "--pooled", "dice", "--by", "site", "--json").out)["pooled"]
    assert {row["site"]: row["value"] for row in rows} == pytest.approx({"A": 0.055, "B": 0.175})


def test_a_series_as_the_target_is_matched_by_its_index():
    def train(trial):
        trial.save_predictions(trial.val["label"])
        return 1

    table = pd.DataFrame({"label": np.arange(40) % 2, "age": np.arange(40)})
    shuffled = table.sample(frac=1, random_state=0)
    run = run_folds(train, shuffled, cv=2, **QUICK)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a perfect score has no interval
        for target in (table["label"], shuffled["label"], shuffled["label"].to_numpy()):
            assert run.pooled_score(metrics.accuracy_score, target=target)["value"].tolist() == [1]
    with pytest.raises(ArgumentError, match="index"):
        run.pooled_score(metrics.accuracy_score, target=table["label"].set_axis(range(100, 140)))


def save_labels(trial):
    trial.save_predictions([case["label"] for case in trial.val])
    return 1


@pytest.mark.parametrize("is_saved_sorted", [False, True])
def test_a_sorted_series_is_matched_with_the_rows_of_a_file_or_refused(is_saved_sorted):
    table = pd.DataFrame({"label": np.arange(40) % 2 * 1.0, "age": np.arange(40)})
    in_order = table.sort_values("label")
    (in_order if is_saved_sorted else table).to_csv("cases.csv", index=False)
    run = run_folds(save_labels, "cases.csv", cv=2, **QUICK)
    labels = in_order["label"]
    assert run.pooled_score(metrics.accuracy_score, target=labels)["value"].tolist() == [1]
    assert run.pooled_score("prediction", by=labels)["value"].tolist() == [0, 1]
    for ambiguous in (labels.rename("truth"), labels.rename("truth").set_axis(range(100, 140))):
        with pytest.raises(ArgumentError, match="index"):
            run.pooled_score(metrics.accuracy_score, target=ambiguous)
