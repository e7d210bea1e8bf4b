"""No trial destroys what another trial, or the caller, has written."""

import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import pytest
from support.inside import mark, wait_for, wait_for_mark

from foldrunner import Command, run_folds
from foldrunner.shipping.overwriting import is_a_cache, is_lost

pytestmark = pytest.mark.filterwarnings("ignore::foldrunner.FoldrunnerWarning")


def everything():
    return b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())


def by_opening(content):
    Path("models/best").write_bytes(content)


def by_replacing(content):
    Path("models/draft").write_bytes(content)
    os.replace("models/draft", "models/best")


def by_removing(content):
    Path("models/best").unlink(missing_ok=True)
    by_opening(content)


def by_emptying_the_folder(content):
    shutil.rmtree("models", ignore_errors=True)
    os.mkdir("models")
    by_opening(content)


def by_torch(content):
    import torch

    torch.save(content.decode(), "models/best")


@pytest.mark.parametrize(
    "save",
    [by_opening, by_replacing, by_removing, by_emptying_the_folder, pytest.param(by_torch, marks=pytest.mark.torch)],
)
def test_a_fold_that_takes_anothers_file_fails_and_the_bytes_are_kept(project, save):
    os.mkdir("models")
    trials = run_folds(lambda trial: save(b"weights %d" % trial.fold) or 1, cv=2, out="run").trials()
    assert trials.status.tolist() == ["done", "error"]
    assert "models/best" in trials.error[1] and trials.trial[0] in trials.error[1]
    assert b"weights 0" in Path("models/best").read_bytes()


def test_a_command_is_held_to_it_too(project):
    project.write("train.py", "import sys\nopen('best', 'w').write('weights ' + sys.argv[1])\nprint('score 1')")
    command = Command([sys.executable, "train.py", "{fold}"], metrics={"score": r"score (\d)"})
    for _ in range(2):  # and reading the log again does not make it done
        assert run_folds(command, cv=2, out="run", rerun="none").trials().status.tolist() == ["done", "error"]
    assert b"weights 1" in everything()
    trials = run_folds(command, cv=2, out="run").trials()  # nor does training it again
    assert trials[["status", "attempts"]].values.tolist() == [["done", 1], ["error", 2]]
    assert Path("best").read_text() == "weights 0"

    assert "cd {dir} &&" in trials.error[1]
    if os.name == "posix":
        line = f"cd {{dir}} && {sys.executable} {Path('train.py').absolute()} {{fold}}"
        assert run_folds(Command(["bash", "-c", line], metrics=command.metrics), cv=2, out="mended").ok


@pytest.mark.parametrize("first_to_end", [1, 2])
def test_a_file_that_two_folds_take_in_turn_goes_back_to_the_first(project, first_to_end):
    def train(trial):
        if trial.fold:
            wait_for_mark(f"saved {trial.fold - 1}")
        Path("best").write_text(f"weights {trial.fold}")
        mark(f"saved {trial.fold}")
        wait_for_mark("saved 2")
        if trial.fold == 3 - first_to_end:
            (result,) = Path("run").glob(f"trials/*f{first_to_end}/attempt-1")
            wait_for(lambda: any(result.glob("overwritten/*.json")))
        return 1

    assert run_folds(train, cv=3, n_jobs=3, out="run").trials().status.tolist() == ["done", "error", "error"]
    assert Path("best").read_text() == "weights 0"


def test_a_fold_never_scores_the_model_of_one_that_runs_beside_it(project):
    def train(trial):
        if trial.fold:
            wait_for_mark("saved 0")
        Path("best").write_bytes(pickle.dumps(trial.fold))
        mark(f"saved {trial.fold}")
        wait_for_mark("saved 1")
        if trial.fold:
            wait_for_mark("read 0")  # or its end would give the file back first
        try:
            return pickle.loads(Path("best").read_bytes())
        finally:
            mark(f"read {trial.fold}")

    with pytest.raises(Exception, match="overwritten"):
        run_folds(train, cv=2, n_jobs=2, out="run")
    assert project.column("status") == ["error", "error"]


def test_equal_and_growing_files_and_caches_pass_and_leave_no_copies(project):
    def train(trial):
        Path("classes.txt").write_text("benign, tumour")
        Path("cache").mkdir(exist_ok=True)
        Path("cache/features").write_text(f"made by {trial.fold}")
        scores = json.loads(Path("scores.json").read_text()) if trial.fold else {}
        Path("scores.json").write_text(json.dumps(scores | {trial.fold: 0.5}, indent=1))
        with open("log.txt", "a") as log:
            print(trial.fold, file=log)
        Path("scratch").write_text(str(trial.fold))
        os.remove("scratch")
        return 1

    assert run_folds(train, cv=3, out="run").ok
    assert not [path for path in Path("run").glob("trials/*/*/overwritten/**/*") if path.is_file()]


def test_trials_that_are_trained_again_may_write_their_common_file_anew(project):
    for version in ("first", "second"):
        task = lambda trial, text=version: Path("classes.txt").write_text(text)  # noqa: E731
        assert run_folds(task, cv=2, out="run", on_change="rerun").ok


def test_a_top_level_that_runs_again_leaves_the_callers_files_alone(project):
    project.write(
        "study.py",
        """
        import logging, os, pathlib
        from foldrunner import run_folds
        logging.basicConfig(filename="study.log", filemode="w", level="INFO")
        pathlib.Path("started.txt").write_text(str(os.getpid()))
        notes = open("notes.txt", "w")
        def train(trial):
            logging.info("from a trial")
            print("a trial's note", file=notes, flush=True)
            return int(pathlib.Path("started.txt").read_text())
        if __name__ == "__main__":
            logging.info("from the caller")
            print("precious", file=notes, flush=True)
            run_folds(train, out="run")
        """,
    )
    caller = project.python("study.py")
    (attempt,) = Path("run").glob("trials/*/attempt-1")
    assert project.column("metrics.score") == [caller.pid]
    assert Path("notes.txt").read_text() == "precious\n"
    assert [path.read_text() for path in attempt.glob("top-level/*")] == ["a trial's note\n"]
    assert "notes.txt" in caller.err and "started.txt" not in caller.err
    assert "from the caller" in Path("study.log").read_text() and "from a trial" in (attempt / "output.log").read_text()


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [(b"abc", b"abc", False), (b"abc", b"abd", True), (b"a\n", b"a\nb\n", False), (b"[1]", b"[1, 2]", False)],
)
def test_what_counts_as_lost(tmp_path, old, new, lost):
    (tmp_path / "old").write_bytes(old), (tmp_path / "new").write_bytes(new)
    assert is_lost(str(tmp_path / "old"), str(tmp_path / "new")) == lost


def test_a_project_is_no_cache_for_the_folder_that_it_lies_in():
    assert not is_a_cache("/cache/.me/project/best.pth", "/cache/.me/project")
    assert is_a_cache("/home/me/.config/tool/state", "/home/me/project")
