"""Run folders of release 0.3.0 open, whole, and go on. That release wrote format-3/, which must never be edited.

They are from `study.py search`, `study.py nested`, `loop.py 2 refuse`, and `foldrunner run` with the arguments in
`COMMAND` and `--only-folds 0`, all under Python 3.11.
"""

import shutil
import sys
from pathlib import Path

import pytest

from foldrunner import load_run

FIXTURE = Path(__file__).parent / "format-3"
COMMAND = ["--cv", "2", "--gpus", "0", "--out", "command", "--metric", r"dice=Dice: (\S+)"]
COMMAND += ["--", "sh", "-c", "python script.py {fold}"]
pytestmark = pytest.mark.filterwarnings("ignore::foldrunner.FoldrunnerWarning")


@pytest.fixture(autouse=True)
def copy(project):
    shutil.copytree(FIXTURE, project.path, dirs_exist_ok=True)


def attempts(name):
    return len(list(Path(name).rglob("attempt-*")))


def test_a_search_keeps_its_prunings_curves_and_returned_values():
    run = load_run("search")
    summary = run.summary()[["params.depth", "done", "pruned"]].to_numpy().tolist()
    assert summary == [[12, 4, False], [3, 4, False], [2, 2, True], [1, 1, True]]
    assert run.ok and (run.best().params, run.best().mean) == ({"depth": 12}, 0.84375)
    assert run.history()["value"].tolist() == [1.0, 0.5] * 11
    assert sorted({value["model"] for value in run.returned().values()}) == [
        "depth 1",
        "depth 12",
        "depth 2",
        "depth 3",
    ]
    assert "pruned" in run.write_report("new.html").read_text()


def test_an_external_set_keeps_its_ensembles_predictions():
    on_the_set = load_run("search").predictions().query("test == 'East'")
    assert on_the_set["case.patient"].tolist() == ["p12", "p12", "p13", "p13"] * 2
    assert (on_the_set["prediction"] * 16).tolist() == [4.5, 5.5, 6.5, 7.5, 13.5, 14.5, 15.5, 16.5]


def test_a_nested_run_keeps_its_choices():
    run = load_run("nested")
    assert run.selected()[["fold", "params.depth", "status"]].to_numpy().tolist() == [[0, 8, "done"], [1, 8, "error"]]
    assert run.selected()["inner_mean"].tolist() == pytest.approx([0.643229, 0.555990], abs=1e-6)
    assert (run.final().params, run.final().predictions["index"].tolist()) == ({"depth": 8}, [24, 25, 26, 27])


def test_reading_them_changes_nothing(project):
    def contents(root):
        return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}

    for name, status in (("search", 0), ("nested", 1), ("calls", 0)):
        project.cli("status", name, expected=status)
    assert contents(project.path) == contents(FIXTURE)


def test_the_same_call_trains_and_predicts_nothing_again(project):
    before = attempts("search")
    project.python("study.py", "search")
    assert attempts("search") == before and not load_run("search").summary()["mixed"].any()


def test_an_unfinished_run_runs_only_what_is_left(project, monkeypatch):
    monkeypatch.setenv("MENDED", "1")
    # Today's libraries may differ from those that ran, which counts where trials are left.
    project.edit("study.py", '"gpus": 0,', '"gpus": 0, "on_change": "keep",')
    project.python("study.py", "nested")
    assert load_run("nested").ok and attempts("nested") == 16


def test_finished_calls_are_loaded(project):
    # A function that is sent by value counts as changed under another Python.
    on_change = "refuse" if sys.version_info[:2] == (3, 11) else "keep"
    assert project.python("loop.py", 2, on_change).out.strip() == "[(0.0, 0.0), (0.25, 0.5)]"
    project.python("loop.py", 3, "keep")
    assert attempts("calls") == len(load_run("calls").returned()) == 3


def test_a_command_keeps_its_curve_and_runs_its_other_fold(project, monkeypatch):
    assert load_run("command").history()["value"].tolist() == [0, 0.25, 0.5]
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    project.cli("run", *COMMAND)
    assert project.column("attempts", "command") == [1, 1]
    assert project.column("metrics.dice", "command") == [0.5, 0.75]
