"""Whatever happens to one trial is reported, and costs no other."""

import ctypes
import json
import math
import mmap
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from support.inside import GIB, MIB, hang, mark, marked, wait_for, wait_for_mark, wait_until_seen

from foldrunner import Command, FoldrunnerError, FoldrunnerWarning, RunFailed, load_run, run_folds


def run_with_fault(fault, **options):
    """Fold 1 of 3 has the fault. Gives its row."""

    def train(trial):
        print("last words of fold", trial.fold)
        return fault(trial) if trial.fold == 1 else trial.fold

    with pytest.warns(FoldrunnerWarning, match=r"(?s)1 of 3.*fold 1, lr=0.1"):
        run = run_folds(train, cv=3, params={"lr": 0.1}, n_jobs=2, out="run", **options)
    table = run.trials()
    assert not run.ok
    assert table["status"][[0, 2]].tolist() == ["done", "done"]
    assert run.summary()[["mean", "done", "planned"]].values.tolist() == [[1, 2, 3]]
    return table.iloc[1]


def bus_error(trial):
    with open(trial.dir / "mapped", "w+b") as file:
        file.truncate(4096)
        mapped = mmap.mmap(file.fileno(), 4096)
        file.truncate(0)
        return mapped[0]


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        pytest.param(lambda t: {}["dice"], "error", "KeyError: 'dice'", id="exception"),
        pytest.param(lambda t: sys.exit(0), "error", "sys.exit(0)", id="sys.exit"),
        pytest.param(lambda t: ctypes.string_at(0), "crashed", "SIGSEGV", id="segfault"),
        pytest.param(lambda t: os.kill(os.getpid(), signal.SIGKILL), "crashed", "SIGKILL", id="SIGKILL"),
        pytest.param(lambda t: os.killpg(0, signal.SIGKILL), "crashed", "SIGKILL", id="killpg"),
        pytest.param(bus_error, "crashed", "SIGBUS", id="bus error"),
        pytest.param(lambda t: os._exit(0), "crashed", "status 0 and left no result", id="os._exit"),
        pytest.param(lambda t: input("Go on? "), "error", "asked for a terminal", id="input"),
        pytest.param(lambda t: bytearray(2**60), "ram_oom", "MemoryError", id="MemoryError"),
    ],
)
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_fault(fault, status, cause, method, capsys):
    row = run_with_fault(fault, start_method=method)
    assert row["status"] == status
    assert cause in row["error"]
    shown = capsys.readouterr().err
    for part in (f"{status} {row['trial']} (fold 1, lr=0.1)", cause, "| last words of fold 1", f"log: {row['log']}"):
        assert part in shown


@pytest.mark.parametrize(
    "asking",
    ["import pdb; pdb.set_trace(); pass", "import getpass; getpass.getpass()", "import os; os.get_terminal_size()"],
)
@pytest.mark.parametrize("is_command", [False, True])
def test_a_trial_that_asks_for_a_terminal_is_told_that_it_has_none(asking, is_command):
    with pytest.raises(RunFailed, match="a trial has neither"):
        run_folds(Command([sys.executable, "-c", asking]) if is_command else lambda trial: exec(asking))


def test_a_failure_is_shown_while_others_still_run(project):
    process = project.start_study(
        """
        def train(trial):
            assert trial.fold == 1, "boom"
            wait_for_mark("seen")
            return 1
        """,
        "cv=2, n_jobs=2, progress=False",
    )
    wait_for(lambda: "AssertionError: boom" in process.err)
    mark("seen")
    process.finish()
    assert project.column("status") == ["error", "done"]


@pytest.mark.slow
def test_a_hang_that_ignores_sigterm():
    def stubborn(trial):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        mark("pid", os.getpid())
        hang()

    row = run_with_fault(stubborn, timeout="2s")
    assert (row["status"], row["error"]) == ("timeout", "it ran past its timeout of 2s")
    assert not psutil.pid_exists(int(wait_for_mark("pid")))


def test_numbers_returned_because_of_a_stop_are_no_result():
    def gives_up_gracefully(trial):
        signal.signal(signal.SIGTERM, lambda *_: mark("asked"))
        wait_for_mark("asked")
        return 0.1

    assert run_with_fault(gives_up_gracefully, timeout=2)["status"] == "timeout"
    assert marked("asked")


def test_nor_are_they_when_the_sigterm_came_from_elsewhere():
    def gives_up_gracefully(trial):
        signal.signal(signal.SIGTERM, lambda *_: None)
        os.kill(os.getpid(), signal.SIGTERM)
        return 0.1

    assert "SIGTERM" in run_with_fault(gives_up_gracefully)["error"]


def test_gigabytes_of_log_output(project):
    process = project.start_study(
        """
        import atexit
        atexit.register(lambda: print("peak", open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]))
        def train(trial):
            for _ in range(2048):
                os.write(1, b"x" * 2**20)
            raise ValueError("after the flood")
        """
    ).finish(1)
    log = project.column("log")[0]
    size = os.path.getsize(log)
    os.unlink(log)
    assert size > 2 * GIB
    assert "| ValueError: after the flood" in process.err
    assert len(process.err) < 10_000
    assert int(process.out.split()[1]) * 1024 < GIB


def test_nan_is_kept_and_flagged():
    def train(trial):
        return math.nan if (trial.params["lr"], trial.fold) == (9, 1) else trial.params["lr"]

    with pytest.warns(FoldrunnerWarning, match=r"fold 1, lr=9\): score is nan"):
        run = run_folds(train, cv=2, params={"lr": [9, 1]}, n_jobs=2)
    assert run.summary()["mean"].tolist() == pytest.approx([math.nan, 1], nan_ok=True)
    assert run.summary()["done"].tolist() == [2, 2]
    assert run.best("score", mode="max").params == {"lr": 1}
    for path in run.dir.rglob("*.json"):
        json.loads(path.read_text(), parse_constant=pytest.fail)


def test_best_passes_over_an_incomplete_config():
    with pytest.warns(FoldrunnerWarning, match="not done"):
        run = run_folds(lambda t: 9 / (t.params["x"] - t.fold), cv=2, params={"x": [1, 5]}, n_jobs=2)
    assert run.best("score", mode="max").params == {"x": 5}


def test_a_truncated_result_is_a_crash_and_is_run_again():
    def train(trial):
        return trial.attempt

    run = run_folds(train, cv=2, out="run")
    result = next(run.dir.glob("trials/*f1/attempt-1/result.json"))
    result.write_bytes(result.read_bytes()[:40])
    assert load_run("run").trials()["status"].tolist() == ["done", "crashed"]
    assert "truncated" in load_run("run").trials()["error"][1]
    assert run_folds(train, cv=2, out="run").trials()["metrics.score"].tolist() == [1, 2]


def test_a_full_disk_loses_no_result_and_the_run_resumes(project):
    mount = ["unshare", "-rm", "sh", "-c"]
    (project.path / "disk").mkdir()
    if not shutil.which("unshare") or subprocess.run([*mount, "mount -t tmpfs x disk"]).returncode:
        pytest.skip("cannot mount a small file system")
    project.write_study(
        """
        def train(trial):
            if trial.fold == 1:
                subprocess.run("cat /dev/zero > disk/filler", shell=True)
                trial.report(0, loss=1)
            return trial.attempt
        """,
        "cv=3",
        out="disk/run",
    )
    study = f"{sys.executable} study.py"
    steps = f"mount -t tmpfs -o size=8m x disk && {study} && cp -r disk/run full && rm disk/filler && {study}"
    process = project.start(*mount, f"{steps} && cp -r disk/run resumed").finish()
    assert "disk" in process.err
    assert "Traceback" not in process.err
    assert project.column("status", "full")[:2] == ["done", "done"]
    assert project.column("status", "full")[2] != "done"
    assert project.column("metrics.score", "resumed") == [1, 1, 1]


def test_retries_keep_each_attempts_log_and_the_trials_files():
    def train(trial):
        print("attempt", trial.attempt)
        (trial.dir / str(trial.attempt)).touch()
        assert trial.attempt > trial.params["needs"]
        return len(os.listdir(trial.dir))

    with pytest.warns(FoldrunnerWarning, match="needs=2"):
        run = run_folds(train, params={"needs": [1, 2]}, retries=1, n_jobs=2)
    table = run.trials()
    assert table[["status", "attempts"]].values.tolist() == [["done", 2], ["error", 2]]
    assert table["metrics.score"][0] == 2
    logs = sorted(run.dir.glob(f"trials/{table['trial'][0]}/attempt-*/output.log"))
    assert [log.read_text().splitlines()[0] for log in logs] == ["attempt 1", "attempt 2"]


def test_fail_fast_stops_the_rest():
    def train(trial):
        if trial.fold == 1:
            hang()
        assert trial.fold == 0, "boom"
        return 1

    with pytest.raises(RunFailed, match=r"(?s)fail_fast.*boom") as caught:
        run_folds(train, cv=4, n_jobs=2, fail_fast=True)
    assert caught.value.run.trials()["status"].tolist() == ["done", "cancelled", "error", "cancelled"]


def test_no_trial_done_raises():
    with pytest.raises(RunFailed, match="ZeroDivisionError") as caught:
        run_folds(lambda trial: 1 / 0, cv=2)
    assert caught.value.run.trials()["status"].tolist() == ["error", "error"]
    with pytest.raises(FoldrunnerError):
        caught.value.run.best("score", mode="max")


def test_a_run_whose_images_are_under_another_root_is_told_what_to_pass(project):
    project.write("list.json", json.dumps({"training": [{"image": f"imagesTr/{n}.nii", "fold": n} for n in range(2)]}))
    with pytest.raises(RunFailed, match=r'(?s)FileNotFoundError.*task file as data.*"dataroot"'):
        run_folds(lambda trial: os.path.getsize(trial.val[0]["image"]), "list.json")


def test_the_host_memory_limit_counts_the_whole_tree():
    def two_children(trial):
        code = "import time; held = b'x' * 150 * 2**20; time.sleep(300)"
        for child in [subprocess.Popen([sys.executable, "-c", code]) for _ in range(2)]:
            child.wait()

    row = run_with_fault(two_children, memory="250MiB")
    assert row["status"] == "ram_oom"
    assert "250 MiB" in row["error"]
    assert row["peak_ram_bytes"] > 250 * MIB


def test_shared_pages_count_once_and_mapped_files_not_at_all():
    def train(trial):
        with open("large", "wb") as file:
            file.write(b"x" * MIB)
            file.truncate(300 * MIB)
        with open("large", "rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.find(b"absent")
        shared = b"x" * 150 * MIB
        for _ in range(3):
            if os.fork() == 0:
                hang()
        marker = b"x" * 40 * MIB
        wait_until_seen(trial, "ram", len(shared) + len(marker))
        return 1

    assert 190 * MIB < run_folds(train, memory="280MiB").trials()["peak_ram_bytes"][0] < 280 * MIB


def test_a_thread_that_never_ends_does_not_hold_up_the_run(monkeypatch, capsys):
    monkeypatch.setattr("foldrunner.core.scheduler.watch._EXIT_PATIENCE_SECONDS", 0.3)

    def train(trial):
        import threading

        threading.Thread(target=hang).start()
        return 1

    assert run_folds(train).ok
    assert "kept it alive" in capsys.readouterr().err
