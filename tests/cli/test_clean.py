import json
from pathlib import Path

import pytest
from support.inside import mark, wait_for_mark

from foldrunner import load_run

STUDY = """
    def train(trial):
        for name in ("model.pt", "checkpoint.pt", "output.log"):
            (trial.dir / name).write_text("the task's own")
        for epoch in range(trial.load_checkpoint() or 0, 3):
            trial.report(epoch, loss=epoch)
            trial.save_checkpoint(epoch + 1)
            if trial.fold == 2 or (trial.fold, trial.attempt, epoch) == (1, 1, 1):
                raise ValueError("interrupted")
        trial.save_predictions([{"dice": 0.5}] * len(trial.val))
"""


def files():
    return {path for path in Path("run").absolute().rglob("*") if path.is_file()}


def clean(project):
    """Returns the files that were deleted."""
    before = files()
    project.cli("clean", "run", "--yes")
    return sorted(before - files())


def tables():
    run = load_run("run")
    return [table.to_csv() for table in (run.trials(), run.summary(), run.history(), run.predictions())]


@pytest.mark.slow
def test_only_checkpoints_of_done_trials_and_superseded_output_go(project, recwarn):
    project.study(STUDY, "list(range(6)), cv=3, retries=1")
    project.cli("resume", "run", "--rerun", "r0f0", expected=1)
    assert project.column("attempts") == [2, 2, 2]
    before, tables_before = files(), tables()

    assert "foldrunner clean run --yes" in project.cli("clean", "run").out
    shown = json.loads(project.cli("clean", "run", "--json").out)
    assert files() == before

    project.cli("clean", "run", "--yes")
    assert set(map(str, before - files())) == {*shown["checkpoints"], *shown["superseded"]}
    assert sorted(str(path).rpartition("-r0")[2] for path in before - files()) == [
        "f0/attempt-1/events.jsonl",
        "f0/attempt-1/files/checkpoint.foldrunner",
        "f0/attempt-1/output.log",
        "f0/files/checkpoint.foldrunner",
        "f1/files/checkpoint.foldrunner",
    ]
    assert tables() == tables_before
    assert clean(project) == []
    project.cli("resume", "run", "--rerun", "none", expected=1)
    assert project.column("attempts") == [2, 2, 2]


def test_a_command_keeps_the_logs_of_the_training_that_it_went_on_from(project):
    script = 'echo "loss 0.{fold}"; test -e "$0"/saved || {{ touch "$0"/saved; exit 1; }}'
    options = ["--cv", 2, "--retries", 1, "--metric", "loss=loss ([0-9.]+)", "--out", "run"]
    project.cli("run", *options, "--", "sh", "-c", script, "{dir}")
    assert project.column("attempts") == [2, 2]
    assert clean(project) == []


def test_a_run_that_is_working_is_left_alone(project):
    body = """
        def train(trial):
            trial.save_checkpoint(1)
            if trial.fold:
                mark("second")
                wait_for_mark("go")
            return 1
    """
    study = project.start_study(body, "cv=2")
    wait_for_mark("second")
    assert "foldrunner cancel" in project.cli("clean", "run", "--yes", expected=2).err
    assert len(list(Path("run").rglob("checkpoint.foldrunner"))) == 2
    mark("go")
    study.finish()


def test_a_folder_that_is_no_run_is_left_alone(project):
    project.write("other/checkpoint.foldrunner", "")
    assert "other" in project.cli("clean", "other", "--yes", expected=2).err
    assert [path.name for path in Path("other").iterdir()] == ["checkpoint.foldrunner"]
