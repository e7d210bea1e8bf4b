"""Submitting, leaving and coming back, on a real cluster."""

import json
import os
import shutil
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
from support import cluster as clusters
from support.cluster import eventually
from support.inside import GIB, hang, hold, mark, marks, meet, wait_for_mark
from support.project import FOLDRUNNER
from support.slurm_trials import gated, own_task, seeded

from foldrunner import FoldrunnerWarning, RunFailed, Slurm, load_run, run_folds
from foldrunner.core.store.folder import RunFolder
from foldrunner.errors import FolderError
from foldrunner.slurm import programs, tasks
from foldrunner.slurm.submissions import SubmissionFolder

cluster = clusters.cluster
pytestmark = pytest.mark.usefixtures("cluster")

GATED = ("run", "support.slurm_trials:gated", "--gpus", "0", "--slurm", "--out", "run")
HELD = {"hold": True}


def test_requests_reach_slurm_and_text_stays_text(cluster, project, monkeypatch):
    folder = project.path / "it's $(touch made) 100%a"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("SBATCH_PARTITION", "urgent")
    monkeypatch.setenv("SLURM_SACK_SOCKET", str(project.path / "sack.socket"))
    comment = 'a\\\' --exclusive "b" #c; $(touch made)\\'
    executor = Slurm("main", "90m", setup=["export SITE=$((6 * 7))"], sbatch={"comment": comment})

    def train(trial):
        mark("job", own_task())
        mark("socket", os.environ["SLURM_SACK_SOCKET"])
        return int(os.environ["SITE"])

    run = run_folds(train, cpus=2, memory="1GiB", executor=executor)
    assert run.trials()["metrics.score"].tolist() == [42]
    shown = cluster.show(marks("job")[0])
    wanted = ("Partition=main", "TimeLimit=01:30:00", "CPUs/Task=2", "MinMemoryNode=1.50G", "gpu:1")
    assert [part for part in (*wanted, f"Comment={comment}", "OverSubscribe=OK") if part not in shown] == []
    assert not list(project.path.rglob("made"))
    assert marks("socket") == [str(project.path / "sack.socket")]
    assert "found no NVIDIA card on its node" in project.cli("status", run.dir).out


def test_a_rejected_submission_says_why_and_can_be_resumed(project):
    rejected = project.cli(*GATED, "--partition", "nowhere", expected=2)
    assert "invalid partition" in rejected.err and "Traceback" not in rejected.err
    assert not RunFolder("run").has_writer()
    mark("go")
    project.cli("resume", "run", "--partition", "main")
    assert project.column("status") == ["done"]


def test_the_advice_on_a_submit_limit_works_and_is_given_for_no_other_limit(cluster, project):
    if "slurmdbd" not in cluster.conf.read_text():
        pytest.skip("limits need accounting")
    mark("go")
    too_many = project.cli(*GATED, "--cv", "3", "--qos", "small", "--time", "5m", "--n-jobs", "1", expected=2).err
    assert "needs 3 jobs" in too_many and "raise --trials-per-job" in too_many
    too_long = project.cli("resume", "run", "--trials-per-job", "3", "--time", "2h", expected=2).err
    assert "QOSMaxWallDuration" in too_long and "--trials-per-job" not in too_long
    project.cli("resume", "run", "--time", "15m")
    assert project.column("status") == ["done"] * 3


def test_a_job_can_ask_for_shards(cluster):
    run_folds(seeded, executor=Slurm(gres="shard:2", sbatch=HELD, wait=False))
    shown = cluster.show(*cluster.queue())
    assert "shard:2" in shown and "gpu:1" not in shown


@pytest.mark.parametrize(("packed", "cpus"), [(3, 3), (6, 4)])
def test_packed_trials_get_a_cpu_each_as_far_as_a_node_has_them(cluster, packed, cpus):
    run_folds(seeded, cv=packed, gpu_memory="1GiB", executor=Slurm(trials_per_job=packed, sbatch=HELD, wait=False))
    assert f"CPUs/Task={cpus}" in cluster.show(*cluster.queue())


def test_a_partitions_better_default_of_cpus_stands():
    def train(trial):
        return int(os.environ["SLURM_CPUS_ON_NODE"])

    run = run_folds(train, cv=2, gpu_memory="1GiB", executor=Slurm("generous", trials_per_job=2))
    assert run.trials()["metrics.score"].tolist() == [4, 4]


def test_a_failing_setup_line_fails_the_trial_and_is_named(project):
    project.write("profile", "false\ntrue\n")
    with pytest.raises(RunFailed, match=r"crashed: its SLURM job \d+_0 ended with no result") as caught:
        run_folds(seeded, gpus=0, executor=Slurm(setup=["source profile", "load-nothing cuda"]), out="run")
    assert "A set-up line failed with status 127: load-nothing cuda" in caught.value.run.trials()["error"][0]
    assert "command not found" in project.cli("logs", "run").out


def test_a_node_without_the_cards_asked_for_fails_its_trials():
    with pytest.raises(RunFailed, match=r"error: .*gpus=1, but"):
        run_folds(seeded, gpus=1, executor=Slurm())


def test_packed_trials_share_a_card_under_their_budgets(gpus):
    gpus.add(), gpus.add()

    def train(trial):
        meet("card", trial.fold, 2)
        if trial.fold:
            hold(3 * GIB)
            hang()
        return 1

    with pytest.warns(FoldrunnerWarning, match="over its budget of 2.00 GiB"):
        run = run_folds(train, cv=2, gpu_memory="2GiB", executor=Slurm(trials_per_job=2))
    assert run.trials()["status"].tolist() == ["done", "gpu_oom"]


def test_arrays_are_split_and_throttled_as_one(cluster):
    run = run_folds(gated, cv=18, n_jobs=2, gpus=0, executor=Slurm(wait=False), out="run")
    eventually(lambda: len(marks("began-*")) == 2)
    first, second = RunFolder("run").writer()["jobs"]
    assert [len(cluster.queue(f"--jobs={job}")) for job in (first, second)] == [16, 2]
    assert sorted(cluster.queue("--states=RUNNING")) == [f"{first}_0", f"{first}_1"]
    assert f"Dependency=afterany:{first}_*(unfulfilled)" in cluster.show(second)
    run.cancel()
    assert set(run.trials()["status"]) == {"cancelled"}
    assert set(run.trials()["error"]) == {"the run was cancelled"}
    eventually(lambda: not cluster.queue(), 20)


def test_a_detached_run_fills_each_free_slot_from_the_next_array_and_no_more(cluster):
    for fold in range(1, 16):
        mark(f"go-{fold}")
    run = run_folds(gated, cv=18, n_jobs=2, gpus=0, executor=Slurm(wait=False), out="run")
    first, second = RunFolder("run").writer()["jobs"]
    eventually(lambda: marks("began-16-*"), 180)
    eventually(lambda: sorted(cluster.queue("--states=RUNNING")) == [f"{first}_0", f"{second}_0"])
    assert f"Dependency=afterany:{first}_*(unfulfilled)" in cluster.show(f"{second}_1")
    mark("go-16")
    eventually(lambda: marks("began-17-*"))
    assert f"{first}_0" in cluster.queue("--states=RUNNING")
    mark("go")
    assert run.wait().ok


def test_a_detached_call_uses_the_slots_that_an_earlier_one_leaves_free(cluster):
    def call(scales):
        return run_folds(gated, params={"scale": scales}, n_jobs=2, gpus=0, executor=Slurm(wait=False), out="run")

    call([1])
    run = call([1, 2, 3])
    first, second = RunFolder("run").writer()["jobs"]
    eventually(lambda: sorted(cluster.queue("--states=RUNNING")) == [f"{first}_0", f"{second}_0"])
    assert f"Dependency=afterany:{first}_*(unfulfilled)" in cluster.show(f"{second}_1")
    run.cancel()


def test_a_later_array_that_gets_a_free_slot_still_waits_for_the_users_own_dependency(cluster, project):
    own = cluster.call("sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap=true").strip()
    options = ("--cv", "18", "--n-jobs", "17", "--sbatch", f"dependency=afterok:{own}")
    waiting = project.start(*FOLDRUNNER, *GATED, *options)
    eventually(lambda: len(cluster.queue()) == 19)
    first, second = RunFolder("run").writer()["jobs"]
    eventually(lambda: f"Dependency=afterok:{own}(unfulfilled)\n" in cluster.show(f"{second}_0"))
    assert f"afterany:{first}_*(unfulfilled)" in cluster.show(f"{second}_1")
    load_run("run").cancel()
    waiting.finish(None)


def test_detach_and_come_back(cluster, project):
    submitted = project.cli(*GATED, "--cv", "2", "--detach")
    assert "foldrunner cancel" in submitted.err
    eventually(lambda: len(marks("began-*")) == 2)
    assert not RunFolder("run").is_locked()
    status = json.loads(project.cli("status", "run", "--json").out)
    assert status["running"] and [trial["status"] for trial in status["trials"]] == ["running"] * 2
    assert f"On SLURM, as {status['slurm_jobs'][0]}" in project.cli("status", "run").out
    attached = project.cli(*GATED, "--cv", "2", "--time", "20m", "--detach").err
    assert "Attached to 2 trials" in attached and "old settings" in attached
    assert "wait or run on SLURM" in project.cli("resume", "run", "--local", expected=2).err
    assert len(cluster.queue()) == 2
    assert not Path("run/summary.csv").exists()
    mark("go")
    run = load_run("run").wait()
    assert Path("run/report.html").exists()
    assert ",score,0.5," in Path("run/summary.csv").read_text()
    assert run.trials()["attempts"].tolist() == [1, 1]


def test_ctrl_c_leaves_the_jobs_and_cancel_ends_a_wait(cluster, project):
    first = project.start(*FOLDRUNNER, *GATED, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    task = wait_for_mark("began-0-1")
    second = project.start(*FOLDRUNNER, "resume", "run")
    eventually(lambda: "Attached to 1 trial" in second.err)
    first.send_signal(signal.SIGINT)
    assert all(f"foldrunner {command} " in first.finish(130).err for command in ("status", "resume", "cancel"))
    assert cluster.queue("--states=RUNNING") == [task]
    project.cli("cancel", "run")
    assert "Stopped: the run was cancelled" in second.finish(1).err
    assert project.column("status") == ["cancelled"]


def test_submitting_from_inside_an_allocation(cluster, project):
    study = project.write_study(
        """
        import json
        def train(trial):
            mark("environment", json.dumps(dict(os.environ)))
            return 1
        """,
        "gpus=0, executor=Slurm()",
    )
    outer = ("--ntasks=2", "--gres=gpu:1", "--mem=700M", "--export=ALL,RANK=1,WORLD_SIZE=2,SBATCH_ARRAY_INX=7")
    project.start("sbatch", *outer, "--output=outer.log", f"--wrap={sys.executable} {study}").finish()
    seen = json.loads(wait_for_mark("environment"))
    assert load_run("run").wait().ok
    assert seen["SLURM_CONF"] == str(cluster.conf) and seen["SLURM_ARRAY_TASK_ID"] == "0"
    inherited = {"SLURM_MEM_PER_NODE", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE"}
    assert not seen.keys() & {*inherited, "RANK", "WORLD_SIZE", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID"}


def test_source_edited_while_jobs_wait_does_not_reach_them(cluster, project):
    project.write("model.py", "def train(trial):\n    return 1\n")
    call = ("run", "model:train", "--cv", "2", "--gpus", "0", "--slurm", "--sbatch", "hold", "--detach", "--out", "run")
    project.cli(*call)
    first, second = cluster.queue()
    cluster.call("scontrol", "release", first)
    eventually(lambda: "done" in project.column("status"))
    project.edit("model.py", "return 1", "return 22")
    assert "on SLURM with other code" in project.cli(*call, "--on-change", "rerun", expected=2).err
    cluster.call("scontrol", "release", second)
    assert load_run("run").wait().summary()[["mean", "mixed"]].values.tolist() == [[1, False]]


def test_waiting_jobs_keep_the_task_that_they_were_given(cluster):
    def call(score, scale):
        executor = Slurm(sbatch=HELD, wait=False)
        return run_folds(
            lambda trial: score, params={"a": scale}, gpus=0, executor=executor, on_change="keep", out="run"
        )

    call(1, scale=1)
    run = call(2, scale=2)
    cluster.call("scontrol", "release", ",".join(cluster.queue()))
    assert run.wait().trials().sort_values("params.a")[["metrics.score", "mixed"]].values.tolist() == [
        [1, True],
        [2, False],
    ]


@pytest.mark.parametrize("begins_on_slurm", [False, True])
def test_a_run_moves_between_executors_with_equal_results(begins_on_slurm):
    def train(trial):
        assert trial.fold or trial.attempt > 1 or not Path("flaky").exists()
        return seeded(trial)

    call = {"task": train, "data": list(range(9)), "cv": 3, "gpus": 0}
    whole = run_folds(**call, out="whole")
    Path("flaky").touch()
    first, then = (Slurm(), None) if begins_on_slurm else (None, Slurm())
    with pytest.warns(FoldrunnerWarning, match="1 of 3 trials are not done"):
        run_folds(**call, out="moved", executor=first)
    moved = run_folds(**call, out="moved", executor=then)
    assert moved.trials()["attempts"].tolist() == [2, 1, 1]
    assert moved.summary().equals(whole.summary())


def test_results_that_show_late_are_waited_for():
    run_folds(seeded, gpus=0, executor=Slurm(), out="run")
    (attempt,) = Path("run/trials").glob("*/attempt-1")
    attempt.rename("elsewhere")  # as another host sees it until its cache of the folder expires
    assert RunFolder("run").has_writer()
    assert load_run("run").trials()["status"].tolist() == ["pending"]
    Path("elsewhere").rename(attempt)
    assert load_run("run").wait().ok


def test_an_unreadable_queue_is_not_an_end_and_the_folder_still_cancels(cluster, monkeypatch, tmp_path):
    run_folds(gated, gpus=0, executor=Slurm(wait=False), out="run")
    wait_for_mark("began-0-1")
    with monkeypatch.context() as workstation:
        workstation.setenv("PATH", str(tmp_path / "nothing"))
        assert "squeue cannot be run here" in RunFolder("run").writer()["waiting_for"]
        assert load_run("run").trials()["status"].tolist() == ["running"]
        load_run("run").cancel()
    assert load_run("run").trials()["status"].tolist() == ["cancelled"]
    eventually(lambda: not cluster.queue(), 20)


def test_jobs_of_another_cluster_are_not_given_up(cluster, project):
    run_folds(seeded, gpus=0, executor=Slurm(sbatch=HELD, wait=False), out="run")
    project.edit("run/slurm/1/submission.json", '"site":"local"', '"site":"other"')
    project.edit("run/slurm/1/submission.json", '"user":0', '"user":1')  # so that this queue shows none of them
    assert load_run("run").trials()["status"].tolist() == ["pending"]
    assert "on the cluster other, and this is local" in RunFolder("run").writer()["waiting_for"]


def test_the_queue_is_asked_in_one_request_and_ever_more_rarely(monkeypatch):
    run_folds(seeded, cv=20, gpus=0, executor=Slurm(sbatch=HELD, wait=False), out="run")
    asked, real = [], programs.queue
    monkeypatch.setattr(programs, "queue", lambda *arguments: asked.append(time.monotonic()) or real(*arguments))
    folder = RunFolder("run")
    eventually(lambda: folder.has_writer() and len(asked) == 3)
    assert asked[1] - asked[0] >= 1 and asked[2] - asked[1] >= 2


def test_a_start_and_a_kill_are_noticed_between_two_rare_requests(cluster, monkeypatch):
    monkeypatch.setattr(tasks, "_FIRST_POLL_SECONDS", 30.0)
    monkeypatch.setattr(tasks, "_KILLED_FILES_SECONDS", 3.0)
    run_folds(gated, gpus=0, executor=Slurm(sbatch=HELD, wait=False), out="run")
    queue, asked, real = RunFolder("run").queue, [], programs.queue
    assert queue.tasks()[0].is_waiting
    monkeypatch.setattr(programs, "queue", lambda *arguments: asked.append(1) or real(*arguments))
    cluster.call("scontrol", "release", *cluster.queue())
    job = wait_for_mark("began-0-1")
    assert not queue.tasks()[0].is_waiting and not asked
    cluster.call("scancel", job)
    eventually(lambda: not queue.live(), 20)


def test_trials_get_the_callers_variables_where_the_site_exports_none(project, monkeypatch):
    project.write("bin/sbatch", f'#!/bin/sh\nexec {shutil.which("sbatch")} --export=NONE "$@"').chmod(0o755)
    monkeypatch.setenv("PATH", str(project.path / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("EPOCHS", "7")
    monkeypatch.setenv("WANDB_SERVICE", "a socket on the login node")
    run = run_folds(lambda trial: int(os.environ["EPOCHS"]) + ("WANDB_SERVICE" in os.environ), gpus=0, executor=Slurm())
    assert run.trials()["metrics.score"].tolist() == [7]


def test_a_search_does_not_answer_scancel_with_new_jobs(cluster, project):
    search = "Search({'x': uniform(0, 1)}, n=12, sampler='tpe'), maximize='score', n_jobs=1"
    body = """
        from scipy.stats import uniform
        from foldrunner import Search, Slurm
        def train(trial):
            return trial.params["x"]
    """
    study = project.start_study(body, f"params={search}, gpus=0, executor=Slurm(sbatch={HELD})")
    eventually(lambda: "Submitted" in study.err)
    cluster.call("scancel", *cluster.queue())
    assert "Stopped: its SLURM job" in study.finish(1).err
    assert len(RunFolder("run").queue.submissions()) == 1


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_detached_run_ends_without_copies_of_files_that_no_trial_read(cluster, project, is_cancelled):
    def has_copy():
        return any(b"for no trial" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())

    project.write("model.py", "def train(trial):\n    return 1\n")
    project.write("notes.py", "TEXT = 'for no trial'\n")
    project.cli("run", "model:train", "--gpus", "0", "--slurm", "--sbatch", "hold", "--detach", "--out", "run")
    assert load_run("run").trials()["status"].tolist() == ["pending"] and has_copy()
    if is_cancelled:
        load_run("run").cancel()
    else:
        cluster.call("scontrol", "release", *cluster.queue())
    eventually(lambda: not cluster.queue())
    assert not has_copy()
    project.cli("resume", "run", "--local")
    assert project.column("metrics.score") == [1]


def test_of_two_hosts_without_locks_only_one_submits():
    run_folds(seeded, gpus=0, executor=Slurm(sbatch=HELD, wait=False), out="run")
    (first,) = RunFolder("run").queue.submissions()
    with pytest.raises(FolderError, match="another call has just submitted"):
        SubmissionFolder.create(first.path, replace(first.record, token="rival"), first.manifest())
    assert SubmissionFolder(first.path).record == first.record
