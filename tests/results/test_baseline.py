"""Paired differences from a baseline, and the paper's table, paragraph and forest plot that show them."""

import io
import json
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score
from support.predicted import predicted
from support.stored import StoredRun, scored

from foldrunner import FoldrunnerWarning
from foldrunner.cli.report import make_report
from foldrunner.core.store.records import Selection
from foldrunner.errors import ArgumentError, FolderError
from foldrunner.results import bootstrap
from foldrunner.results.statistics import holm

pytestmark = pytest.mark.filterwarnings("error::foldrunner.errors.FoldrunnerWarning")

COMPARED = ["difference", "difference_low", "difference_high", "p", "p_holm"]
NAMES = {"cnn": "CNN & co", "forest": "Forest", "clinical": "Clinical"}
CLINICAL = {"model": "clinical"}


def rank_auc(y, risks, axis=-1):
    positives = y.sum(axis)
    rank_sum = (stats.rankdata(risks, axis=axis) * y).sum(axis)
    return (rank_sum - positives * (positives + 1) / 2) / (positives * (y.shape[axis] - positives))


def test_the_difference_agrees_with_scipys_paired_bootstrap():
    generator = np.random.default_rng(0)
    y, shared = generator.integers(0, 2, 300), generator.normal(size=300)
    new, old = (gain * y + shared + generator.normal(0, 0.5, 300) for gain in (1.0, 0.85))
    run = predicted({"new": new, "old": old}, key=None).run
    ours, baseline = run.pooled_score(roc_auc_score, target=y, baseline={"model": "old"}).to_dict("records")
    theirs = stats.bootstrap(
        (y, new, old),
        lambda y, new, old, axis: rank_auc(y, new, axis) - rank_auc(y, old, axis),
        paired=True,
        method="percentile",
        n_resamples=4000,
        random_state=0,
    )
    (low, high), draws = theirs.confidence_interval, theirs.bootstrap_distribution
    assert ours["difference"] == pytest.approx(roc_auc_score(y, new) - roc_auc_score(y, old))
    assert [ours["difference_low"], ours["difference_high"]] == pytest.approx([low, high], abs=0.05 * (high - low))
    assert ours["p"] == pytest.approx(2 * min(np.mean(draws <= 0), np.mean(draws >= 0)), abs=0.03)
    assert np.isnan([baseline[name] for name in COMPARED]).all()


def simulated(kind, patients, images, gain, studies=600):
    """Returns the difference of two models in each study. A patient's images share most of their variance."""
    generator, groups = np.random.default_rng(0), np.repeat(np.arange(patients), images)
    noise = generator.normal(0, 1, (2 * studies, patients))[:, groups]
    noise += generator.normal(0, 0.3, noise.shape)
    shared = np.repeat(generator.normal(0, 1, (studies, patients))[:, groups], 2, axis=0)
    gains, repeats = np.tile([gain, 0], studies)[:, None], np.zeros_like(groups)
    if kind == "auc":
        y = groups % 2 == 1
        scorer = bootstrap.AucScorer(groups, repeats, y, list(shared + noise + y * (1 + gains)))
        spread = np.sqrt(2 * 2.09)
        truth = stats.norm.cdf((1 + gain) / spread) - stats.norm.cdf(1 / spread)
    elif kind == "accuracy":
        scorer = bootstrap.MeanScorer(groups, repeats, list((shared + noise + 1 + gains > 0).astype(float)))
        truth = stats.norm.cdf((1 + gain) / np.sqrt(2.09)) - stats.norm.cdf(1 / np.sqrt(2.09))
    else:
        scorer, truth = bootstrap.MeanScorer(groups, repeats, list(shared + noise + gains)), gain
    drawn = bootstrap.Bootstrap(scorer, seed=0)
    return [drawn.difference(2 * study, 2 * study + 1) for study in range(studies)], truth


@pytest.mark.parametrize(
    "study", [("mean", 30, 10), ("accuracy", 200, 1), pytest.param(("auc", 100, 2), marks=pytest.mark.slow)]
)
def test_intervals_cover_the_truth_and_equal_models_seldom_differ(study):
    found, truth = simulated(*study, gain=0.5)
    covered = np.mean([one.difference_low <= truth <= one.difference_high for one in found])
    equal, _ = simulated(*study, gain=0)
    rejected = np.mean([one.p < 0.05 for one in equal])
    print(f"{study}: {covered:.1%} cover, {rejected:.1%} have p < 0.05")
    assert 0.925 <= covered <= 0.975 and 0.025 <= rejected <= 0.075
    assert all(not one.difference_low <= 0 <= one.difference_high for one in found if one.p < 0.05)


@pytest.fixture
def run():
    generator, groups = np.random.default_rng(0), np.arange(120) // 2
    hardness = generator.normal(0, 0.05, 120)
    means = {"clinical": 0.6, "forest": 0.602, "cnn": 0.8}
    dice = {name: mean + hardness + generator.normal(0, 0.03, 120) for name, mean in means.items()}
    return predicted(dice, groups=groups, columns={"site": ["A_1"] * 60 + ["B"] * 60}).run


def test_each_level_is_compared_and_holm_covers_all(run, capsys):
    table = run.pooled_score("dice", by="site", baseline=CLINICAL)
    values = table.pivot(index="params.model", columns="site", values="value")
    differences = table.pivot(index="params.model", columns="site", values="difference")
    assert differences.drop("clinical").values == pytest.approx(
        (values - values.loc["clinical"]).drop("clinical").values
    )
    assert table["p_holm"].tolist() == pytest.approx(holm(table["p"].values).tolist(), nan_ok=True)
    assert (table["p_holm"] < 0.05).tolist() == [False] * 4 + [True] * 2 and table["p"].min() > 0
    assert table.drop(columns=COMPARED).equals(run.pooled_score("dice", by="site"))
    make_report(run.dir, None, None, None, as_json=True, pooled="dice", by="site", baseline=["model=clinical"])
    assert [row["p"] for row in json.loads(capsys.readouterr().out)["pooled"]][2:] == table["p"][2:].tolist()


@pytest.mark.parametrize(("typed", "row"), [("1e-4", 0), ("true", 1), ('"0.5"', 2), ("[8,8]", 3), ("None", 4)])
def test_the_command_line_reads_a_baseline_as_it_reads_a_param(typed, row, capsys):
    dice = np.linspace(0, 0.5, 20)
    models = [0.0001, True, "0.5", (8, 8), None]
    run = predicted({model: dice + number / 10 for number, model in enumerate(models)}).run
    make_report(run.dir, None, None, None, as_json=True, pooled="dice", baseline=[f"model={typed}"])
    differences = [one["difference"] for one in json.loads(capsys.readouterr().out)["pooled"]]
    assert differences == pytest.approx([None if number == row else (number - row) / 10 for number in range(5)])


def test_the_command_line_takes_a_baseline_by_its_id_and_rounds(project):
    dice = np.linspace(0.1, 0.4, 20)
    stored = predicted({"old": dice + 0.01111, "new": dice + 0.13456})
    words = ["--pooled", "dice", "--baseline", stored.configs[0].id, "--digits", "2", "--table", "markdown"]
    numbers = re.findall(r"\d\.\d+", project.cli("report", "run", *words).out)
    assert {"0.26", "0.38", "0.12"} <= set(numbers)


def test_a_clear_difference_survives_holms_factor_in_a_large_table():
    dice = np.random.default_rng(0).normal(0.8, 0.05, (2, 1200)) + np.array([[0], [0.3]])
    run = predicted({"old": dice[0], "new": dice[1]}).run
    table = run.pooled_score("dice", by=np.arange(1200) // 20, baseline={"model": "old"})
    assert table["p_holm"].count() == 60 and 0 < table["p_holm"].max() < 0.001


def test_a_handful_of_differing_cases_proves_no_more_than_by_the_exact_test():
    right = (np.arange(200) >= 40).astype(float)
    run = predicted({"old": right, "new": np.maximum(right, np.arange(200) < 5)}).run
    assert run.pooled_score("dice", baseline={"model": "old"})["p"][1] == pytest.approx(stats.binomtest(5, 5).pvalue)


def test_draws_without_spread_give_no_interval_and_no_p():
    dice = np.linspace(0.1, 0.7, 20)
    run = predicted({"old": dice, "same": dice, "shifted": dice + 0.1, "perfect": np.ones(20)}).run
    table = run.pooled_score("dice", baseline={"model": "old"})
    assert table["ci_low"].isna().tolist() == [False, False, False, True]
    assert table["difference"][1:3].tolist() == pytest.approx([0, 0.1])
    assert table["p"].isna().tolist() == [True, True, True, False]


@pytest.mark.parametrize(
    ("baseline", "complaint"),
    [
        ({"lr": 1}, "2 configs.*depth=3.*depth=4"),
        ({"lr": 3}, "no config.*lr=2"),
        ({"lrr": 1}, "'lrr'.*'lr'"),
        (3, "baseline"),
    ],
)
def test_a_baseline_is_one_config(baseline, complaint):
    run = StoredRun([{"lr": lr, "depth": depth} for lr in (1, 2) for depth in (3, 4)], folds=2).run
    with pytest.raises(ArgumentError, match=complaint), pytest.warns(FoldrunnerWarning, match="not done"):
        run.pooled_score("dice", baseline=baseline)


def test_the_papers_table(run):
    scores = run.pooled_score("dice", by="site", baseline=CLINICAL)
    run.export("paper/table.md", scores=scores, layout="wide", digits=2, names=NAMES | {"dice": "Dice"})
    text = Path("paper/table.md").read_text()
    head, _, *rows = (line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("|"))
    compared = ["difference", "p (Holm)"]
    assert head == ["config", r"A\_1 (n = 60)", "B (n = 60)"]
    assert [row[0] for row in rows] == ["CNN &amp; co", *compared, "Forest", *compared, "Clinical"]
    last = scores.iloc[-1]
    assert rows[0][2] == f"{last.value:.2f} [{last.ci_low:.2f}, {last.ci_high:.2f}]"
    assert rows[1][2] == f"{last.difference:.2f} [{last.difference_low:.2f}, {last.difference_high:.2f}]"
    assert rows[2][2] == "< 0.001" and rows[5][2] == f"{scores.p_holm[3]:.3f}"
    assert re.search(r"Dice .*95%.*groups.*Clinical.*Holm", text)

    assert "(n = 60)" in run.export(scores=scores.query("site == 'B'"), layout="wide").splitlines()[0]
    in_full = pd.read_csv(io.StringIO(run.export("csv", scores=scores, digits=2, names=NAMES)))
    assert in_full["name"].unique().tolist() == list(NAMES.values())
    assert in_full[["value", "p"]].values[1].tolist() == pytest.approx([round(last.value, 2), last.p])


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_tables_and_the_methods_compile_and_fit_the_page(run):
    scores = run.pooled_score("dice", by="site", baseline=CLINICAL)
    for layout in ("wide", "methods"):
        run.export(Path(f"{layout}.tex"), scores=scores, layout=layout, digits=3, names=NAMES)
    run.export(path="means.tex", layout="wide")
    parts = "\\par\\noindent".join(rf"\input{{{name}}}" for name in ("methods", "wide", "means"))
    Path("paper.tex").write_text(rf"\documentclass{{article}}\begin{{document}}\sloppy{parts}\end{{document}}")
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper"]
    compiled = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert compiled.returncode == 0 and "Overfull" not in compiled.stdout, compiled.stdout
    assert re.search(r"^\\multicolumn.*deviation", Path("means.tex").read_text(), re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "named", "complaint"),
    [
        (("csv", "table.xlsx"), {}, "table.xlsx"),
        (("markdown", "table.tex"), {}, "table.tex.*markdown"),
        (("table.txt",), {}, "table.txt"),
        (("table.csv",), {"layout": "methods"}, "methods"),
        ((), {"digits": -1}, "digits"),
        ((), {"names": {"unet": "U-Net"}}, "'unet'.*clinical"),
        ((), {"scores": pd.DataFrame({"value": [1]})}, "pooled_score"),
    ],
)
def test_an_export_names_its_mistake(run, arguments, named, complaint):
    with pytest.raises(ArgumentError, match=complaint):
        run.export(*arguments, **named)
    assert not list(Path().glob("table.*"))


def test_an_export_replaces_an_export_and_nothing_else(run, project):
    for name, layout in [("t.csv", "wide"), ("t.tex", "wide"), ("t.tex", "methods"), ("t.md", "long")]:
        run.export(name, layout=layout)
        assert run.export(name) == Path(name).read_text()
    assert run.write_report("page.html") == run.write_report("page.html")
    for name, text in {"main.tex": r"\documentclass{article}", "cases.csv": "image,label", "a.html": "<p>"}.items():
        project.write(name, text)
        with pytest.raises(FolderError, match=name):
            run.write_report(name) if name.endswith("html") else run.export(name)
        assert Path(name).read_text() == text


def test_an_export_that_was_edited_by_hand_is_kept_beside_the_new_one(run, project):
    for layout in ("long", "wide"):
        run.export("t.tex", layout=layout)
    assert not list(Path().glob("*.bak"))
    edits = [Path("t.tex").read_text().replace(r"\hline", rule) for rule in (r"\toprule", r"\midrule")]
    for edited in edits:
        Path("t.tex").write_text(edited)
        assert run.export("t.tex") == Path("t.tex").read_text()
    assert [path.read_text() for path in sorted(Path().glob("*.bak"))] == edits


def test_the_methods_say_what_went_wrong_too():
    audit = {"source": "KFold with seed 0", "leaks": ["a leak"]}
    scores = {"a": [1, 2, 3, 4, 5, None], "b": [2, 3, 1, 5, 3, 4]}
    stored = scored(scores, repeats=2, sizes=(20, 10), audit=audit, selection=Selection("score", "min"))
    stored.folder.write_manifest(replace(stored.folder.manifest(), provenance={"python": "3.10.1"}))
    with pytest.warns(FoldrunnerWarning, match="1 of 12"):
        text = stored.run.export(layout="methods", names={"a": "Ours"})
    facts = [
        "Ours; model=b",
        "30 cases",
        "3-fold",
        "KFold",
        "leak",
        "2 times",
        "lowest mean score",
        "1 failed",
        "3.10.1",
    ]
    assert [fact for fact in facts if fact not in text] == []
    assert "bootstrap" not in text and "group" not in text and text.count("\n") == 1


def test_the_forest_plot_draws_each_difference_against_zero(run):
    scores = run.pooled_score("dice", by="site", baseline={"model": "forest"})
    plot = run.write_report(scores=scores).read_text().partition("difference from model=forest")[2].partition("<h2")[0]
    (zero,) = set(map(float, re.findall(r'class="zero" d="M([\d.]+)', plot)))
    points = np.array(re.findall(r'class="estimate" d="M([\d.]+)', plot), float) - zero
    differences = scores.dropna(subset="difference").sort_values("site", kind="stable")["difference"].values
    assert points / points.max() == pytest.approx(differences / differences.max(), abs=0.002)
    assert "difference from model=clinical" in run.write_report().read_text()


def test_sites_that_outnumber_the_configs_become_the_rows():
    dice = np.random.default_rng(0).random((2, 60))
    run = predicted({"old": dice[0], "new": dice[1]}, columns={"site": list("ABCD") * 15}).run
    scores = run.pooled_score("dice", by="site", baseline={"model": "old"})
    lines = run.export(scores=scores, layout="wide", digits=2).splitlines()
    head, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|"))
    assert head == ["site", "model=old", "model=new"]
    assert [row[0] for row in rows[::3]] == [f"{site} (n = 15)" for site in "ABCD"]
    old, new = dice[:, 3::4].mean(axis=1)
    assert [cell.partition(" ")[0] for cell in rows[9][1:]] == [f"{old:.2f}", f"{new:.2f}"]
    assert rows[10][1] == "" and rows[10][2].startswith(f"{new - old:.2f} [")


def test_the_methods_name_the_metric_and_the_draws(run):
    text = run.export(layout="methods", scores=run.pooled_score("dice"), names={"dice": "Dice score"})
    assert "Dice score" in text and "2,000" in text
    assert "1,000" in run.export(layout="methods", scores=run.pooled_score(lambda y, p: 1, target="site"))
