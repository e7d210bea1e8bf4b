"""Checkpoints, restarts and the on_oom ladder."""

import os
import signal

import pytest
from support.inside import MIB, hang, mark, marks, wait_for_mark

from foldrunner import Command, FoldrunnerError, FoldrunnerWarning, RunFailed, load_run, run_folds
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.trial.restarts import Forecast, Level
from foldrunner.memory.timeline import MOST_BUCKETS, Series


def out_of_memory():
    raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")


def leaking(trial):
    held = []
    for epoch in range(trial.load_checkpoint() or 0, 30):
        try:
            held.append(b"x" * 10 * MIB)
            with open(trial.dir / "epochs", "a") as file:
                print(epoch, file=file)
            trial.report(epoch)
            trial.save_checkpoint(epoch + 1)
        except Exception:
            continue
    return 1


def test_a_leaking_trial_restarts_before_its_limit_and_loses_no_step(capsys):
    run = run_folds(leaking, memory="150MiB", fail_fast=True)
    row = run.trials().iloc[0]
    assert row["status"] == "done"
    assert row["attempts"] >= 3
    assert (run.best("score", mode="max").trial_dirs[0] / "epochs").read_text().split() == list(map(str, range(30)))
    attempts = RunFolder(run.dir).trial(row["trial"]).attempts()
    assert max(attempt.result().peak_ram_bytes for attempt in attempts) < 150 * MIB
    assert "host memory" in capsys.readouterr().err


@pytest.mark.slow
def test_a_command_restarts_too(project):
    import sys

    code = "import foldrunner, scheduler.test_recovery as t; t.leaking(foldrunner.current_trial()); print('score 1')"
    run = run_folds(Command([sys.executable, "-c", code], metrics={"score": r"score (\d)"}), memory="200MiB")
    assert run.ok
    assert run.trials()["attempts"][0] >= 2


@pytest.mark.slow
def test_gpu_memory_seen_from_outside_causes_a_restart(project, gpus):
    gpus.add()
    body = """
        def train(trial):
            for held, epoch in enumerate(range(trial.load_checkpoint() or 0, 5), start=1):
                hold(held * GIB)
                wait_for(lambda: trial._folder.control().peaks.get("gpu") == held * GIB)
                trial.save_checkpoint(epoch + 1)
            return 1
    """
    assert "3.00 GiB of 4.00 GiB" in project.study(body, "gpu_memory='4GiB'").err
    assert project.trials()[["status", "attempts"]].values.tolist() == [["done", 2]]


@pytest.mark.slow
def test_a_restarted_torch_trial_equals_an_unbroken_one():
    def train(trial):
        import random

        import numpy as np
        import torch

        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
        adam = torch.optim.Adam(model.parameters())
        first = 0
        if state := trial.load_checkpoint():
            model.load_state_dict(state["model"])
            adam.load_state_dict(state["adam"])
            first = state["epoch"]
        for epoch in range(first, 6):
            for batch in torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=4, shuffle=True):
                adam.zero_grad()
                (model(batch) * random.random() - np.random.rand()).square().mean().backward()
                adam.step()
            if trial.params["broken"] and epoch == 3 and trial.attempt == 1:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            trial.save_checkpoint({"epoch": epoch + 1, "model": model.state_dict(), "adam": adam.state_dict()})
        return sum(weights.sum() for weights in model.parameters())

    table = run_folds(train, params={"broken": [False, True]}, n_jobs=2).trials()
    assert table["attempts"].tolist() == [1, 2]
    assert table["metrics.score"][0] == table["metrics.score"][1]


@pytest.mark.parametrize(
    ("loads", "advances", "options", "attempts"),
    [(False, True, {}, 1), (True, True, {"restarts": False}, 1), (True, False, {}, 2), (True, True, {}, 4)],
    ids=["never loads", "switched off", "no progress", "progress for three attempts"],
)
def test_when_restarts_stop(loads, advances, options, attempts):
    def train(trial):
        done = (trial.load_checkpoint() or 0) if loads else 0
        trial.save_checkpoint(min(done + advances, 3))
        raise MemoryError

    with pytest.raises(RunFailed) as caught:
        run_folds(train, **options)
    assert caught.value.run.trials()[["status", "attempts"]].values.tolist() == [["ram_oom", attempts]]


def test_a_save_that_is_cut_short_leaves_the_last_checkpoint():
    class Fatal:
        def __reduce__(self):
            os.kill(os.getpid(), signal.SIGKILL)

    def train(trial):
        if state := trial.load_checkpoint():
            return state
        trial.save_checkpoint(7)
        return trial.save_checkpoint([b"x" * MIB, Fatal()])

    assert run_folds(train, retries=1).trials()["metrics.score"].tolist() == [7]


@pytest.mark.parametrize(
    ("held", "peaks", "restart_at"),
    [
        pytest.param([970, 971, 971, 972], None, None, id="flat near the limit"),
        pytest.param([500, 600, 650, 660, 660], None, None, id="a cache that has filled"),
        pytest.param([300] * 7, [500, 500, 920, 920, 920, 930, 930], None, id="validation at every third save"),
        pytest.param([300, 301, 700, 302, 303, 704], None, None, id="validation that leaves its outputs"),
        pytest.param([300, 301, 302, 800, 801, 802], None, None, id="one copy of the best model"),
        pytest.param([100, 120, 140, 160], [900] * 4, None, id="a slow leak under a peak of the start-up"),
        pytest.param([100, 300, 500, 700], None, 3, id="a leak"),
        pytest.param([100, 150, 200, 250, 300], [200, 750, 750, 750, 900], 4, id="a leak under validation"),
    ],
)
def test_only_what_piles_up_leads_to_a_restart(held, peaks, restart_at):
    first, *later = [Level("ram", *pair, limit=1000) for pair in zip(held, peaks or held, strict=True)]
    forecast = Forecast(first)
    assert next((save for save, level in enumerate(later, 1) if forecast.runs_out(level)), None) == restart_at


def test_the_ladder_adds_steps_trains_from_scratch_and_marks_the_config():
    def train(trial):
        assert not os.listdir(trial.dir)
        (trial.dir / "model").touch()
        mark(f"tried-{trial.fold}-{trial.attempt}", trial.params)
        if trial.fold and trial.params["batch"] > 2:
            out_of_memory()
        return 1

    ladder = [{"batch": 8}, {"amp": True}, {"batch": 2}, {"batch": 1}]
    with pytest.warns(FoldrunnerWarning, match="mixed|other parameters"):
        run = run_folds(train, cv=2, params={"batch": 8}, on_oom=ladder, fail_fast=True)
    assert marks("tried-1-*") == ["{'batch': 8}", "{'batch': 8, 'amp': True}", "{'batch': 2, 'amp': True}"]
    assert run.trials()[["params.batch", "mixed"]].values.tolist() == [[8, True], [2, True]]
    assert run.summary()["mixed"].tolist() == [True]


def test_folds_that_all_took_the_same_step_show_it_and_are_not_mixed(project):
    script = "test {batch} = 2 && echo score {fold} || (echo CUDNN_STATUS_ALLOC_FAILED; exit 1)"
    words = ["--cv", "2", "--param", "batch=8", "--on-oom", "batch=2", "--metric", r"score=score (\d)", "--out", "run"]
    project.cli("run", *words, "--", "sh", "-c", script)
    with pytest.warns(FoldrunnerWarning, match="other parameters"):
        assert load_run("run").summary()[["params.batch", "mixed"]].values.tolist() == [[2, False]]
    assert load_run("run").best("score", mode="max").params == {"batch": 2}


@pytest.mark.slow
def test_a_resumed_trial_stays_on_the_step_that_its_checkpoint_is_from(project):
    body = """
        def train(trial):
            if trial.params["batch"] > 2:
                raise MemoryError
            if trial.load_checkpoint():
                return trial.attempt
            trial.save_checkpoint(1)
            mark("saved")
            hang()
    """
    process = project.start_study(body, "params={'batch': 8}, on_oom=[{'batch': 2}]")
    wait_for_mark("saved")
    process.kill()
    project.python("study.py")
    assert project.trials()[["params.batch", "metrics.score"]].values.tolist() == [[2, 3]]


@pytest.mark.slow
def test_a_run_that_is_killed_between_two_rungs_goes_on_with_the_next(project):
    body = """
        def train(trial):
            batch = trial.params["batch"]
            mark(f"began-{batch}-{trial.attempt}")
            if batch == 8:
                raise MemoryError
            if batch == 4 and trial.attempt == 1:  # it has the slot for which the other waits
                hang()
            return batch
    """
    arguments = "params={'batch': [8, 4]}, on_oom=[{'batch': 2}], n_jobs=1"
    process = project.start_study(body, arguments)
    wait_for_mark("began-4-1")
    process.kill()
    load_run("run").wait()
    project.study(body, arguments)
    assert project.trials()[["metrics.score", "attempts"]].values.tolist() == [[2, 2], [4, 2]]


def test_a_bad_ladder():
    with pytest.raises(FoldrunnerError, match="on_oom"):
        run_folds(lambda trial: hang(), on_oom={"amp": True})


def test_a_kill_while_the_kernel_counts_one_for_memory_is_ram_oom(monkeypatch):
    monkeypatch.setattr("foldrunner.core.scheduler.exit_status.kills_by_the_system", lambda: 10**9)
    with pytest.raises(RunFailed, match="ram_oom"):
        run_folds(lambda trial: os.kill(os.getpid(), signal.SIGKILL))


def test_a_timeline_is_bounded_and_keeps_floor_and_peak():
    series = Series()
    for step in range(100_000):
        series.add(step, {31_337: 9, 77_777: 1}.get(step, 5))
    assert MOST_BUCKETS / 2 <= len(series.buckets) <= MOST_BUCKETS
    assert sum(bucket.count for bucket in series.buckets) == 100_000
    assert [bucket.first <= 31_337 <= bucket.last for bucket in series.buckets if bucket.high == 9] == [True]
    assert [bucket.first <= 77_777 <= bucket.last for bucket in series.buckets if bucket.low == 1] == [True]
