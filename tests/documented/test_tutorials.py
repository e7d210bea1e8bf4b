"""Follows each section of docs/tutorial.md word for word."""

import re
from pathlib import Path

import pytest

from foldrunner import load_run

pytestmark = pytest.mark.documented

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "tutorial.md").read_text()
SECTIONS = dict(re.findall(r"^## ([^\n]*).*?^```sh\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))
OUTCOMES = {  # the run, its number of trials, and what the best config has to reach
    "Python: brain MRI": ("runs/brain_mri", 10, "grey", 0.85),
    "From a CSV to a paper": ("runs/study", 45, "auc", 0.75),
    "A notebook": ("tutorials/runs/notebook", 6, "accuracy", 0.9),
    "An unmodified script": ("runs/script", 6, "accuracy", 0.9),
    "Hydra": ("runs/hydra", 6, "dice", 0.7),
    "SLURM": ("runs/digits", 6, "accuracy", 0.85),
    "An ensemble": ("runs/ensemble", 3, "dice", 0.6),
}
SEARCH = "A search, an honest score and a final model"
ONE_LINE = "One line for a loop that leaks"  # tests/isolated runs it


def test_the_search(clone):
    clone.start("bash", "-ec", SECTIONS[SEARCH]).finish()
    run = load_run("runs/brain_search")
    assert run.ok and (run.trials()["status"] == "pruned").mean() > 0.25
    assert run.summary()["mean"].item() > 0.6 and run.final().metrics["dice"] > 0.7


@pytest.mark.parametrize("title", [title for title in SECTIONS if title not in (SEARCH, ONE_LINE)])
def test_tutorial(title, clone, request):
    if title == "SLURM":
        request.getfixturevalue("cluster")
    clone.start("bash", "-ec", SECTIONS[title]).finish()
    folder, trials, metric, least = OUTCOMES[title]
    run = load_run(folder)
    assert run.trials()["attempts"].tolist() == [1] * trials
    assert run.ok and run.best(metric, mode="max").mean > least
    if "paper" in title:
        assert "Oslo" in Path("runs/paper/main.tex").read_text()
        assert "Lyon" in Path("runs/paper/methods.md").read_text()


def test_every_tutorial_is_on_the_page():
    commands = "".join(SECTIONS.values())
    assert [file.name for file in (ROOT / "tutorials").glob("*.*") if file.name not in commands] == []
