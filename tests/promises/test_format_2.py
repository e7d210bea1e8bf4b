"""Run folders of release 0.2.0 open, whole, and resume. That release wrote format-2/, which must never be edited.

`study.py search` and `study.py nested` wrote the two folders of format 2. `command`, which has format 1, is from
`foldrunner run` with the arguments in `COMMAND` and `--only-folds 0`.
"""

import shutil
import sys
from pathlib import Path

import pytest

from foldrunner import load_run

FIXTURE = Path(__file__).parent / "format-2"
COMMAND = ["--cv", "2", "--gpus", "0", "--out", "command", "--metric", r"dice=Dice: (\S+)"]
COMMAND += ["--", "sh", "-c", "python script.py {fold}"]
pytestmark = pytest.mark.filterwarnings("ignore::foldrunner.FoldrunnerWarning")


@pytest.fixture(autouse=True)
def copy(project):
    shutil.copytree(FIXTURE, project.path, dirs_exist_ok=True)


def test_a_search_keeps_its_prunings_its_winner_and_its_refit():
    run = load_run("search")
    summary = run.summary()
    assert summary["params.depth"].tolist() == [12, 9, 4, 3, 2, 1]
    assert summary["done"].tolist() == [4, 2, 2, 2, 1, 1]
    assert summary["pruned"].tolist() == [False] + [True] * 5
    assert run.ok and run.trials()["status"].value_counts().to_dict() == {"done": 13, "pruned": 12}
    assert (run.best().params, run.best().mean) == ({"depth": 12}, 0.84375)
    final = run.final()
    assert final.metrics == {"dice": 0.84375} and final.dir.is_relative_to(Path.cwd())
    assert final.predictions["index"].tolist() == [24, 25, 26, 27]


def test_a_search_keeps_its_groups_columns_and_curves():
    run = load_run("search")
    by_site = run.pooled_score("dice", by="site").dropna(subset="value")
    assert by_site[["site", "value", "n", "n_groups"]].to_numpy().tolist() == [
        ["north", 0.84375, 12, 6],
        ["south", 0.84375, 12, 6],
    ]
    assert run.history()["value"].tolist() == [1.0, 0.5] * 13
    assert "pruned" in run.write_report("new.html").read_text()


def test_a_nested_run_keeps_its_choices():
    run = load_run("nested")
    assert run.selected()[["fold", "params.depth", "status"]].to_numpy().tolist() == [[0, 8, "done"], [1, 8, "error"]]
    assert run.selected()["inner_mean"].tolist() == pytest.approx([0.643229, 0.555990], abs=1e-6)
    assert run.summary()[["config", "done", "planned"]].to_numpy().tolist() == [["selected", 1, 2]]
    assert (run.final().params, run.final().predictions["index"].tolist()) == ({"depth": 8}, [24, 25, 26, 27])


def test_reading_them_changes_nothing(project):
    def contents(root):
        return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}

    for name, status in (("search", 0), ("nested", 1)):
        project.cli("status", name, expected=status)
    assert contents(project.path) == contents(FIXTURE)


@pytest.mark.parametrize(("name", "attempts"), [("search", 13), ("nested", 16)])
def test_the_same_call_runs_only_what_is_left(project, name, attempts):
    Path("mended").touch()
    project.python("study.py", name)
    assert load_run(name).ok
    assert len(list(Path(name).glob("trials/*/attempt-*"))) == attempts


def test_it_can_be_resumed_once_the_same_call_has_taken_it_over(project):
    assert "Make the same call again" in project.cli("resume", "nested", expected=2).err
    project.python("study.py", "nested", expected=None)
    Path("mended").touch()
    project.cli("resume", "nested")
    assert load_run("nested").selected()["status"].tolist() == ["done", "done"]


def test_a_command_keeps_its_curve_and_runs_its_other_fold(project, monkeypatch):
    assert load_run("command").history()["value"].tolist() == [0, 0.25, 0.5]
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    project.cli("run", *COMMAND)
    assert project.column("attempts", "command") == [1, 1]
    assert project.column("metrics.dice", "command") == [0.5, 0.75]


@pytest.mark.parametrize("on_change", ["refuse", "keep"])
def test_an_edited_script_is_not_taken_for_the_one_that_ran(project, on_change):
    project.edit("study.py", "depth / 16", "depth / 8")
    project.edit("study.py", '"gpus": 0', f'"gpus": 0, "on_change": "{on_change}"')
    shown = project.python("study.py", "search", expected=int(on_change == "refuse")).err
    assert "the script" in shown if on_change == "refuse" else load_run("search").summary()["mixed"].all()


def test_a_commands_edited_script_is_refused(project):
    assert not load_run("command").summary()["mixed"].any()
    Path("script.py").write_text(Path("script.py").read_text() + "\nEPOCHS = 2\n")
    assert "file script.py" in project.cli("run", *COMMAND, expected=2).err


def test_a_checkpoint_that_names_a_module_of_that_release_loads(project):
    body = """
        import pickle, pathlib, foldrunner
        def train(trial):
            trial.save_checkpoint(foldrunner.Trial)
            file = trial.dir / "checkpoint.foldrunner"
            content = pickle.dumps(pickle.loads(file.read_bytes()), protocol=2)
            assert b"foldrunner.core.trial.trial\\n" in content
            file.write_bytes(content.replace(b"foldrunner.core.trial.trial", b"foldrunner.worker.trial"))
            return trial.load_checkpoint() is foldrunner.Trial
    """
    project.python(project.write_study(body, name="new.py"))
    assert project.column("metrics.score") == [1]
