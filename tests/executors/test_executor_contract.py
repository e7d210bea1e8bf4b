"""What holds wherever trials run: each test runs on this machine, by both start methods, and on SLURM."""

import csv
import os
import random
import signal

import pytest
from support import cluster as clusters
from support.inside import MIB, hang, mark, marked, marks
from support.slurm_trials import seeded

from foldrunner import FoldrunnerWarning, RunFailed, Slurm, load_run, run_folds
from foldrunner.options.run_options import Options, Policy, Splitting
from foldrunner.plan.build import make_plan
from foldrunner.session.session import open_session

cluster = clusters.cluster


@pytest.fixture(params=["local", "forkserver", "slurm"])
def executor(request, monkeypatch):
    if request.param == "forkserver":
        monkeypatch.setitem(run_folds.__wrapped__.__kwdefaults__, "start_method", "forkserver")
    if request.param != "slurm":
        return None
    request.getfixturevalue("cluster")
    return Slurm("main", "10m", trials_per_job=3)


def test_each_trial_gets_its_cases_its_seed_and_a_process_of_its_own(executor):
    def train(trial):
        mark(trial.id, os.getpid())
        return {"val": sum(trial.val) * trial.params["scale"], "seeded": random.random() == first_draw(trial.seed)}

    def first_draw(seed):
        return random.Random(seed).random()

    splits = [([0, 1], [2, 3]), ([2, 3], [0, 1])]
    run = run_folds(train, [1, 2, 4, 8], cv=splits, params={"scale": [1, 10]}, gpus=0, executor=executor)
    assert run.trials()["metrics.val"].tolist() == [12, 3, 120, 30]
    assert run.trials()["metrics.seeded"].all()
    assert len(set(marks("*"))) == 4
    with open(run.dir / "summary.csv") as file:
        assert [float(row["mean"]) for row in csv.DictReader(file) if row["metric"] == "val"] == [7.5, 75]
    assert "scale=10" in (run.dir / "report.html").read_text()


def faulty(trial):
    if marked("mended") or trial.fold == 0:
        return 1
    if trial.fold == 1:
        raise ValueError("bad label")
    if trial.fold == 2:
        os.kill(os.getpid(), signal.SIGSEGV)
    held = b"x" * 400 * MIB
    hang()
    return len(held)


def test_failures_are_told_apart_and_only_they_run_again(executor, capsys):
    call = {"cv": 4, "memory": "300MiB", "gpus": 0, "out": "run", "executor": executor}
    with pytest.warns(FoldrunnerWarning, match="3 of 4 trials are not done"):
        run = run_folds(faulty, **call)
    assert run.trials()["status"].tolist() == ["done", "error", "crashed", "ram_oom"]
    assert "ValueError: bad label" in capsys.readouterr().err
    mark("mended")
    assert run_folds(faulty, **call).trials()["attempts"].tolist() == [1, 2, 2, 2]
    assert run.ok


def test_retries_and_the_ladder(executor):
    def train(trial):
        if trial.params["batch"] > 2:
            raise MemoryError
        return 1 / (trial.attempt - 2)

    with pytest.warns(FoldrunnerWarning, match="other parameters"):
        run = run_folds(train, params={"batch": 8}, on_oom=[{"batch": 2}], retries=1, gpus=0, executor=executor)
    assert run.trials()[["attempts", "params.batch", "metrics.score"]].values.tolist() == [[3, 2, 1]]


def test_fail_fast_leaves_the_rest_cancelled(executor):
    with pytest.raises(RunFailed, match="fail_fast stopped the run") as caught:
        run_folds(lambda trial: 1 / trial.fold, cv=7, n_jobs=1, fail_fast=True, gpus=0, executor=executor)
    assert caught.value.run.trials()["status"].tolist() == ["error"] + ["cancelled"] * 6


def test_prepare_runs_once_before_all_trials(executor):
    def prepare(data):
        mark(f"prepared-{os.getpid()}")
        return sum(data)

    run = run_folds(lambda trial: trial.shared, [1, 2, 3, 4], cv=4, prepare=prepare, gpus=0, executor=executor)
    assert run.trials()["metrics.score"].tolist() == [10] * 4
    assert len(marks("prepared-*")) == 1


def test_no_trial_starts_after_prepare_failed(executor):
    with pytest.raises(RunFailed, match="prepare failed: ZeroDivisionError") as caught:
        run_folds(seeded, [1, 2], cv=2, prepare=lambda data: 1 / 0, gpus=0, executor=executor)
    assert caught.value.run.trials()[["status", "attempts"]].values.tolist() == [["cancelled", 0]] * 2


def test_batches_add_up_and_each_is_waited_for(executor):
    ended = []

    def plan(scale):
        return make_plan(seeded, None, Splitting(), params={"scale": scale})

    def on_end(trial, result):
        ended.append((trial.config.params["scale"], result.status))

    with open_session(
        "run",
        Options(gpus=0, start_method=run_folds.__wrapped__.__kwdefaults__["start_method"]),
        Policy(),
        executor=executor,
    ) as session:
        session.run(plan(1), on_end=on_end)
        assert ended == [(1, "done")]
        late = [plan(3)]
        session.run(plan([1, 2]), more=lambda: late.pop() if late and len(ended) > 2 else None, on_end=on_end)
        assert ended == [(1, "done"), (1, "done"), (2, "done"), (3, "done")]
        session.conclude()
    assert load_run("run").trials()["attempts"].tolist() == [1, 1, 1]


def test_the_start_method_is_honoured(executor):
    def forks(trial):
        with open("/proc/self/cmdline") as file:
            return "foldrunner.worker.forkserver" in file.read()

    for method, expected in (("spawn", 0), ("forkserver", 1)):
        run = run_folds(forks, start_method=method, gpus=0, executor=executor)
        assert run.trials()["metrics.score"].tolist() == [expected]
