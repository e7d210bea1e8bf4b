"""Time limits, preemption, killed jobs and lost parents, on a real cluster."""

import os
import shutil
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
from support import cluster as clusters
from support.cluster import eventually
from support.inside import mark, marked, marks, wait_for_mark
from support.slurm_trials import gated, stepping

from foldrunner import Command, Slurm, load_run, run_folds
from foldrunner.core.store.folder import RunFolder
from foldrunner.slurm import programs

cluster = clusters.cluster
pytestmark = pytest.mark.usefixtures("cluster")


def signal_task(trial, number, out="run"):
    """Signals the task that runs this trial. scancel would repeat its signal while others of the array wait."""
    (task,) = RunFolder(out).queue.tasks([trial])
    process = psutil.Process(task.submission.state(task.number)["pid"])
    assert str(Path(out).absolute()) in process.cmdline()
    process.send_signal(number)


def is_training():
    return any("training" in log.read_text() for log in Path("run").glob("trials/*/*/output.log"))


def steps(run, fold):
    return list(map(int, (Path(run.trials()["dir"][fold]) / "steps").read_text().split()))


def test_a_real_time_limit_stops_at_a_checkpoint_and_requeues(cluster):
    def train(trial):
        return stepping(trial) if trial.fold == 1 else trial.attempt

    # With a warning as long as the limit, SLURM sends it at its first look, which is within 30 s.
    executor = Slurm(time="2m", sbatch={"signal": "B:USR2@120"}, trials_per_job=3, wait=False)
    run = run_folds(train, cv=3, gpus=0, executor=executor, out="run")
    eventually(lambda: marked("began-1-2"), 180)
    mark("go")
    assert run.wait().ok
    assert run.trials()["attempts"].tolist()[::2] == [1, 1]
    assert int(marks("from-1-2")[0]) > 0
    assert steps(run, 1) == list(range(1, len(steps(run, 1)) + 1))
    assert "Restarts=0" not in cluster.show(marks("began-1-2")[0])


def show_running_as(state, project, monkeypatch):
    """SLURM shows some flags only for an instant, so the real squeue's answer is reworded."""
    project.write("bin/squeue", f'#!/bin/sh\n{shutil.which("squeue")} "$@" | sed s/RUNNING/{state}/').chmod(0o755)
    monkeypatch.setenv("PATH", str(project.path / "bin"), prepend=os.pathsep)


def test_a_warning_is_heeded_while_the_job_shows_as_signaling(cluster, project, monkeypatch):
    show_running_as("SIGNALING", project, monkeypatch)
    run = run_folds(stepping, gpus=0, executor=Slurm(wait=False), out="run")
    task = wait_for_mark("began-0-1")
    signal_task(run.trials()["trial"][0], signal.SIGUSR2)
    eventually(lambda: task in cluster.queue("--states=PENDING"), 60)
    mark("go")
    assert run.wait().trials()[["status", "attempts"]].values.tolist() == [["done", 2]]
    assert int(marks("from-0-2")[0]) > 0


def test_only_a_job_that_is_being_ended_has_no_time_left(project, monkeypatch):
    run = run_folds(gated, gpus=0, executor=Slurm(time="1h", wait=False), out="run")
    task = wait_for_mark("began-0-1")
    has_time, status = {}, {}
    for state in ("STOPPED", "RESIZING", "YET_UNKNOWN", "REQUEUE_HOLD", "COMPLETING"):
        with monkeypatch.context() as patch:
            show_running_as(state, project, patch)
            has_time[state] = programs.seconds_left(task) is not None
            status[state] = load_run(run.dir).trials()["status"][0]
    assert [state for state in has_time if not has_time[state]] == ["COMPLETING"]
    assert {state: one for state, one in status.items() if one != "running"} == {"REQUEUE_HOLD": "pending"}


def test_requeues_are_bounded_and_a_trial_without_checkpoints_is_stopped(cluster):
    executor = Slurm(sbatch={"signal": "B:USR2@1"}, trials_per_job=2, max_requeues=1, wait=False)
    run = run_folds(gated, cv=2, gpus=0, executor=executor, out="run")
    task = wait_for_mark("began-0-1")
    cluster.call("scancel", "--full", "--signal=USR2", task)  # reaches the trial too, which must not die of it
    eventually(lambda: task in cluster.queue("--states=PENDING"))
    assert run.trials()["status"].tolist() == ["pending"] * 2
    eventually(lambda: marked("began-0-2") and "lookout" in cluster.call("squeue", "--steps"))
    cluster.call("scancel", "--signal=USR2", task)  # reaches steps only
    trials = run.wait().trials()
    assert trials[["status", "attempts"]].values.tolist() == [["timeout", 2], ["cancelled", 0]]
    assert "after 1 requeue" in trials["error"][0]


@pytest.mark.parametrize(("saves", "status"), [(None, "timeout"), ("own.ckpt", "done"), ("{dir}/own.ckpt", "done")])
def test_a_script_is_requeued_at_its_time_limit_only_if_it_saved_something(project, saves, status):
    project.write(
        "train.py",
        """
        import os, sys, time
        for path in sys.argv[1:]:
            if os.path.exists(path):
                sys.exit()
            open(path, "w").write("epoch 1")
        print("training", flush=True)
        time.sleep(240)
        """,
    )
    command = Command([sys.executable, "train.py", *filter(None, [saves])])
    executor = Slurm(time="1m", sbatch={"signal": "B:USR2@1"}, wait=False)
    run = run_folds(command, gpus=0, executor=executor, out="run")
    eventually(is_training)
    signal_task(run.trials()["trial"][0], signal.SIGUSR2)
    (row,) = run.wait().trials().itertuples()
    assert (row.status, row.attempts) == (status, 2 if saves else 1)
    assert saves or "--time" in row.error


def test_a_preempted_trial_is_requeued_although_it_saved_nothing(cluster):
    def train(trial):
        print("training", flush=True)
        time.sleep(240 if trial.attempt == 1 else 0)
        return 1

    executor = Slurm("graceful", sbatch={"nodelist": "node1", "exclusive": True}, wait=False)
    run = run_folds(train, gpus=0, executor=executor, out="run")
    eventually(is_training)
    eventually(lambda: "lookout" in cluster.call("squeue", "--steps"))
    cluster.call("sbatch", "--partition=urgent", "--nodelist=node1", "--exclusive", "--output=/dev/null", "--wrap=true")
    assert run.wait().trials()[["status", "attempts"]].values.tolist() == [["done", 2]]


def test_a_trial_is_submitted_again_right_after_scancel(cluster):
    def call():
        return run_folds(gated, gpus=0, executor=Slurm(wait=False), out="run")

    call()
    cluster.call("scancel", wait_for_mark("began-0-1"))
    run = call()
    mark("go")
    assert run.wait().ok and len(RunFolder("run").queue.submissions()) == 2


@pytest.mark.parametrize(("partition", "stops_at_a_save"), [("main", False), ("graceful", True)])
def test_preemption_is_no_failure_and_goes_on_from_the_checkpoint(cluster, partition, stops_at_a_save):
    executor = Slurm(partition, sbatch={"nodelist": "node1"}, wait=False)
    run = run_folds(stepping, gpus=0, fail_fast=True, executor=executor, out="run")
    task = wait_for_mark("began-0-1")
    eventually(lambda: "lookout" in cluster.call("squeue", "--steps"))
    cluster.call("sbatch", "--partition=urgent", "--nodelist=node1", "--exclusive", "--output=/dev/null", "--wrap=true")
    eventually(lambda: task in cluster.queue("--states=PENDING"))
    mark("go")
    assert run.wait().trials()[["status", "attempts"]].values.tolist() == [["done", 2]]
    assert int(marks("from-0-2")[0]) > 0
    first = RunFolder("run").trial(run.trials()["trial"][0]).attempt(1)
    assert bool(first.checkpoint_state().restart) == stops_at_a_save


@pytest.mark.parametrize("accounting", [True, False], ids=["sacct", "no sacct"])
def test_killed_and_cancelled_jobs_end_their_trials_within_30_s(cluster, accounting, monkeypatch, tmp_path):
    if not accounting:
        lines = cluster.conf.read_text().splitlines(keepends=True)
        (tmp_path / "slurm.conf").write_text("".join(line for line in lines if not line.startswith("Accounting")))
        monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    run = run_folds(gated, cv=4, n_jobs=2, gpus=0, executor=Slurm(wait=False), out="run")
    killed, cancelled = wait_for_mark("began-0-1"), wait_for_mark("began-1-1")
    job, began = killed.partition("_")[0], time.monotonic()
    cluster.call("scancel", f"{job}_3")
    mark("go-2")
    cluster.call("scancel", cancelled)
    signal_task(run.trials()["trial"][0], signal.SIGKILL)
    trials = run.wait().trials()
    assert time.monotonic() - began < 30
    assert trials["status"].tolist() == ["crashed", "cancelled", "done", "cancelled"]
    assert f"its SLURM job {killed} ended with no result" in trials["error"][0]
    has_accounting = accounting and "slurmdbd" in cluster.conf.read_text()
    eventually(
        lambda: programs.accounted_states([job], None).get(cancelled) == ("CANCELLED" if has_accounting else None)
    )
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))  # the verdicts outlast SLURM's memory
    assert load_run("run").trials()["status"].equals(trials["status"])


def test_trials_do_not_wait_for_ever_on_a_prepare_job_that_was_cancelled(cluster):
    executor = Slurm(sbatch={"hold": True}, wait=False)
    run = run_folds(gated, prepare=lambda data: 1, gpus=0, executor=executor, out="run")
    prepare, trials = RunFolder("run").writer()["jobs"]
    cluster.call("scancel", prepare)
    cluster.call("scontrol", "release", trials)
    (row,) = run.wait().trials().itertuples()
    assert (row.status, row.attempts) == ("cancelled", 0)
    assert row.error.startswith(f"prepare failed: its SLURM job {prepare}_0")


def test_forty_trials_finish_once_each_through_a_requeue_a_kill_and_a_lost_parent(project):
    study = project.write_study(
        """
        from support.slurm_trials import gated, stepping
        def train(trial):
            if trial.fold in (1, 3):
                (stepping if trial.fold == 1 else gated)(trial)
            mark(f"finished-{trial.fold}-{os.getpid()}", trial.fold)
            return trial.fold
        """,
        "cv=40, gpus=0, executor=Slurm(trials_per_job=2)",
    )
    parent = project.start(sys.executable, study)
    eventually(lambda: marked("began-1-1") and marked("began-3-1"))
    os.kill(parent.pid, signal.SIGKILL)
    signal_task(project.column("trial")[1], signal.SIGUSR2)
    signal_task(project.column("trial")[3], signal.SIGKILL)
    eventually(lambda: project.column("status")[3] == "crashed")

    again = project.start(sys.executable, study)
    eventually(lambda: marked("began-1-2") and marked("began-3-2"), 240)
    mark("go")
    again.finish()
    assert "Attached to" in again.err and "Submitted 1 trial to SLURM" in again.err
    run = load_run("run")
    assert run.trials()["metrics.score"].tolist() == list(range(40))
    assert Counter(marks("finished-*")) == Counter(map(str, range(40)))
    assert run.trials()["attempts"].tolist() == [2 if fold in (1, 3) else 1 for fold in range(40)]
    assert steps(run, 1) == list(range(1, len(steps(run, 1)) + 1))
