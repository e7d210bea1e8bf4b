import json
import os
import signal
import sys

import pytest
from support.inside import mark, wait_for, wait_for_mark
from support.project import FOLDRUNNER
from support.stored import StoredRun

from foldrunner.cli.arguments import parse_values

TASKS = """
from support.inside import *

def train(trial):
    print("hello from fold", trial.fold, "attempt", trial.attempt)
    trial.report(7, loss=0.5)
    if trial.fold == 1 and not marked("go"):
        mark("started")
        wait_for_mark("go")
    print("goodbye")
    return {"dice": trial.fold}
"""


@pytest.fixture
def running(project):
    project.write("pkg/tasks.py", TASKS)
    process = project.start(*FOLDRUNNER, "run", "pkg.tasks:train", "--cv", "3", "--out", "run")
    wait_for_mark("started")
    return process


@pytest.mark.slow
def test_an_unmodified_script(project):
    project.write(
        "train.py",
        """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--fold", type=int)
        parser.add_argument("--lr", type=float)
        args = parser.parse_args()
        print(f"Dice: {args.fold / 10 + args.lr:.4f}")
        """,
    )
    words = ["run", "--cv", "3", "--param", "lr=1e-3,1e-4", "--metric", "dice=Dice: ([0-9.]+)", "--out", "run"]
    command = ["--", sys.executable, "train.py", "--fold", "{fold}", "--lr", "{lr}"]
    rows = [line.split() for line in project.cli(*words, *command).out.splitlines()]
    assert [row[:4] for row in rows[2:4]] == [
        ["lr=0.001", "dice", "0.1010", "0.1000"],
        ["lr=0.0001", "dice", "0.1001", "0.1000"],
    ]
    document = json.loads(project.cli(*words, "--json", *command).out)
    assert [row["attempts"] for row in document["trials"]] == [1] * 6
    assert document["summary"][0]["mean"] == pytest.approx(0.101)

    project.edit("train.py", "/ 10", "/ 5")
    assert "train.py" in project.cli("resume", "run", expected=2).err
    assert "0.2010" in project.cli("resume", "run", "--on-change", "rerun").out


@pytest.mark.slow
def test_status_logs_cancel_and_resume_from_another_terminal(project, running, tmp_path):
    status = project.cli("status", "run").out
    assert "1 done, 1 running, 1 pending" in status
    assert "step 7 loss=0.5000" in status
    assert project.cli("logs", "run").out == "hello from fold 1 attempt 1\n"
    assert project.cli("logs", "run", "f0", "--tail", "1").out == "goodbye\n"
    ambiguous = project.cli("logs", "run", "r0", expected=2).err
    assert all(f"{trial} (fold {fold}" in ambiguous for fold, trial in enumerate(project.column("trial")))

    project.cli("cancel", "run")
    assert project.column("status") == ["done", "cancelled", "cancelled"]
    running.finish(1)
    assert "not running" in project.cli("cancel", "run").out

    mark("go")
    project.start(*FOLDRUNNER, "resume", project.path / "run", cwd=tmp_path).finish()
    assert project.column("attempts") == [1, 2, 1]
    assert "attempt 1" in project.cli("logs", "run", "f1", "--attempt", "1").out


def test_watch_and_follow_end_with_the_run(project, running):
    watch = project.start(*FOLDRUNNER, "status", "run", "--watch")
    follow = project.start(*FOLDRUNNER, "logs", "run", "--follow")
    wait_for(lambda: "1 running" in watch.out and "hello" in follow.out)
    mark("go")
    assert "3 done" in watch.finish().out
    assert follow.finish().out.endswith("goodbye\n")


def test_an_interrupted_run_exits_with_130_and_says_how_to_go_on(running):
    running.send_signal(signal.SIGTERM)
    assert "foldrunner resume" in running.finish(130).err
    assert "Traceback" not in running.err


def test_resume_needs_only_the_folder(project):
    project.study("def train(trial):\n    return 1 / (trial.fold + marked('mended'))", "cv=2")
    assert "ZeroDivisionError" in project.cli("status", "run", expected=1).out
    os.unlink("study.py")
    mark("mended")
    project.cli("resume", "run")
    assert project.column("metrics.score") == [1, 1]


def test_parameter_values():
    values = parse_values('1e-3, 2,007,true,None,none,adam,"a,b",[1,2],1_0,nan,-.5', "x")
    assert repr(values) == repr([0.001, 2, "007", True, None, "none", "adam", "a,b", [1, 2], "1_0", "nan", -0.5])


@pytest.mark.slow
def test_logs_shows_a_failed_prepare_and_else_prefers_a_trial(project):
    study = """
        def prepare(data):
            print("preparing")
            assert marked("mended")

        def train(trial):
            print("training")
            return 1
    """
    project.study(study, "prepare=prepare", expected=1)
    assert "AssertionError" in project.cli("logs", "run").out
    mark("mended")
    project.cli("resume", "run")
    assert project.cli("logs", "run").out == project.cli("logs", "run", "r0f0").out == "training\n"
    assert project.cli("logs", "run", "prepare").out == "preparing\n"


def test_status_gives_no_diagnosis_where_none_was_made(project):
    StoredRun([{}], folds=1).attempt(0, 0, "ram_oom", error="killed with its job")
    status = project.cli("status", "run", expected=1).out
    assert "killed with its job" in status and "None" not in status
