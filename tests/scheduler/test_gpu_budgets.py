"""Budgets and placement, through the real pynvml and simulated cards."""

import json
import os
import re
import shutil
import sys

import pytest
from support import simulated_card as machine
from support.inside import GIB, MIB, mark, marked, marks, wait_for, wait_for_mark

CARD = "def train(trial):\n    mark(f'card-{trial.fold}', os.environ['CUDA_VISIBLE_DEVICES'])\n    return 1"
BLIND = "NVML cannot tell which process holds GPU memory"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_trial_over_budget_is_stopped_and_its_neighbour_goes_on(project, gpus, method):
    gpus.add()
    process = project.start_study(
        """
        import signal
        def train(trial):
            assert trial.device == "cuda:0"
            hold(GIB, lists=COMPUTE | GRAPHICS)
            meet("both", trial.fold, 2)
            wait_until_seen(trial, "gpu", GIB)
            if trial.fold == 0:
                wait_for_mark("stopped")
                return 1
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if os.fork() == 0:
                os.setsid()
                if os.fork() == 0:  # an orphan in a session of its own still counts
                    mark("over", os.getpid())
                    hold(1.5 * GIB)
                    hang()
                os._exit(0)
            hang()
        """,
        f"cv=2, gpu_memory='2GiB', start_method={method!r}",
    )

    pid = wait_for_mark("over")
    wait_for(lambda: not os.path.exists(f"/proc/{pid}"))
    mark("stopped")
    assert re.search(r"2\.50 GiB.*2\.00 GiB", process.finish().err)
    assert project.trials()[["status", "peak_gpu_bytes"]].values.tolist() == [["done", GIB], ["gpu_oom", 2.5 * GIB]]
    assert BLIND not in process.err


@pytest.mark.parametrize("visible", ["2,0,-1,1", "uuids"])
def test_only_inherited_cards_are_leased_and_by_uuid(project, gpus, monkeypatch, visible):
    cards = [gpus.add() for _ in range(3)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"{cards[2][:14]},{cards[0]}" if visible == "uuids" else visible)
    project.study(CARD, "cv=4")
    assert set(marks("card-*")) == {cards[0], cards[2]}


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_script_that_chooses_its_cards_does_not_undo_the_lease(project, gpus, method):
    cards = [gpus.add() for _ in range(3)]
    body = CARD.replace("return 1", "meet('both', trial.fold, 2)\n    return 1")
    project.study("os.environ['CUDA_VISIBLE_DEVICES'] = '1,2'\n" + body, f"cv=2, start_method={method!r}")
    assert sorted(marks("card-*")) == sorted(cards[1:])


def test_gpus_0_hides_the_cards_and_needs_no_working_driver(project, gpus):
    gpus.add()
    gpus.set(init_error=18)
    assert "GpuError" in project.study(CARD, expected=1).err
    project.study(CARD, "gpus=0")
    assert marks("card-*") == [""]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gpu_memory='9GiB'", "9.00 GiB, which no card here can hold: 8.00 GiB (Simulated card), 4.00 GiB"),
        ("gpus=2, gpu_memory='6GiB'", "fewer than 2 cards here can hold"),
        ("gpus=3", "only 2 cards"),
    ],
)
def test_what_can_never_fit_is_refused(project, gpus, arguments, message):
    gpus.add(8 * GIB), gpus.add(4 * GIB)
    assert message in project.study(CARD, arguments, expected=1).err
    assert not os.path.exists("run")


COUNTING = """
    def train(trial):
        name = f"live-{os.getpid()}"
        mark(name)
        most = len(marks("live-*"))
        if not marked("full"):
            wait_for(lambda: len(marks("live-*")) >= %d or marked("full"))
            wait_for_mark("go")
        most = max(most, len(marks("live-*")))
        mark("full")
        os.unlink(name + ".mark")
        return most
"""


@pytest.mark.parametrize(
    ("card", "arguments", "at_once", "reason"),
    [
        ({}, "gpu_memory='2.5GiB'", 3, "2.50 GiB on 1 GPU: GPU 0 has room for 512 MiB"),
        ({"reserved": 300 * MIB}, "gpu_memory='50%'", 2, "GPU 0 has room for 0 MiB"),
        ({}, "gpu_memory=None", 1, "1 free GPU: GPU 0 is leased to 1 trial"),
        ({"mode": machine.EXCLUSIVE_PROCESS}, "gpu_memory='1GiB'", 1, "exclusive-process mode"),
        ({"total": 0}, "gpu_memory=None", 1, "is leased to 1 trial"),
    ],
)
def test_packing_counts_reservations_that_are_not_used_yet(project, gpus, card, arguments, at_once, reason):
    gpus.add(**card)
    process = project.start_study(COUNTING % at_once, f"cv=4, {arguments}")
    assert reason in project.wait_until_waiting()
    mark("go")
    process.finish()
    assert max(project.column("metrics.score")) == at_once


@pytest.mark.slow
def test_two_runs_do_not_promise_the_same_memory(project, gpus):
    gpus.add()
    runs = [project.start_study(COUNTING % 2, "cv=3, gpu_memory='3GiB'", name=f"{n}.py", out=n) for n in "ab"]
    for out in "ab":
        project.wait_until_waiting(out)
    mark("go")
    for process in runs:
        process.finish()
    assert max(project.column("metrics.score", "a") + project.column("metrics.score", "b")) == 2


@pytest.mark.slow
def test_a_killed_runs_leases_end_with_it(project, gpus):
    gpus.add()
    first = project.start_study("def train(trial):\n    mark('started')\n    hang()", name="first.py", out="first")
    wait_for_mark("started")
    second = project.start_study(CARD, "gpu_memory='1GiB'")
    project.wait_until_waiting()
    first.kill()
    second.finish()


@pytest.mark.slow
def test_used_memory_is_not_counted_on_top_of_its_reservation(project, gpus):
    gpus.add()
    body = "def train(trial):\n    hold(3.5 * GIB)\n    meet('both', os.getpid(), 2)\n    return 1"
    first = project.start_study(body, "gpu_memory='4GiB'", name="first.py", out="first")
    wait_for(lambda: marks("both-*"))
    project.study(body, "gpu_memory='4GiB'")
    first.finish()


@pytest.mark.slow
def test_other_programs_memory_makes_a_budget_wait_and_otherwise_warns(project, gpus):
    gpus.add()
    foreign = gpus.foreign(6 * GIB)
    unbudgeted = project.start_study(CARD, "cv=2", name="other.py", out="other").finish()
    assert unbudgeted.err.count("Other programs hold 6.00 GiB of GPU 0") == 1

    process = project.start_study(CARD, "gpu_memory='4GiB'")
    reason = "Waiting for 4.00 GiB on 1 GPU: GPU 0 has room for 2.00 GiB (other programs hold 6.00 GiB)"
    wait_for(lambda: reason in process.err)
    project.wait_until_waiting()
    assert reason in project.cli("status", "run").out
    assert project.column("status") == ["pending"]
    foreign.unlink()
    process.finish()


LINGERING = """
    def train(trial):
        mark(f"started-{trial.fold}")
        if trial.fold == 0:
            hold(GIB, lists=COMPUTE | EVEN_DEAD)
            wait_until_seen(trial, "gpu", GIB)
        return 1
"""


def test_the_next_trial_waits_for_a_dead_ones_memory(project, gpus):
    gpus.add()
    process = project.start_study(LINGERING, "cv=2")
    wait_for(lambda: "done" in process.err and "Waiting for" in process.err)
    assert not marked("started-1")
    next((gpus.folder / "held").iterdir()).unlink()
    assert "was not free" not in process.finish().err


@pytest.mark.slow
def test_that_wait_is_bounded(project, gpus):
    gpus.add()
    impatient = "\n    import foldrunner.core.scheduler.gpu_pool as g; g.RELEASE_PATIENCE_SECONDS = 1"
    assert "was not free 1 s after it ended" in project.study(impatient + LINGERING, "cv=2").err


@pytest.mark.slow
def test_mig_slices_are_cards(project, gpus, monkeypatch):
    gpus.add(40 * GIB), gpus.add(mode=machine.PROHIBITED), gpus.add()
    slices = [gpus.add(10 * GIB, slice_of=0) for _ in range(2)]
    gpus.set(forbidden_cards=0b100)
    project.study(CARD, "cv=2")
    assert sorted(marks("card-*")) == sorted(slices)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", slices[1])
    project.start_study(CARD, "cv=2", out="one").finish()
    assert marks("card-*") == [slices[1]] * 2


def test_an_older_driver(project, gpus):
    gpus.add()
    gpus.set(old_driver=1)
    project.study("def train(trial):\n    hold(2 * GIB)\n    hang()", "gpu_memory='1GiB'", expected=1)
    assert project.column("status") == ["gpu_oom"]


def test_an_mps_client_is_not_killed(project, gpus):
    gpus.add()
    body = "def train(trial):\n    hold(2 * GIB, lists=MPS)\n    wait_for_mark('told')\n    return 1"
    process = project.start_study(body, "gpu_memory='1GiB'")
    wait_for(lambda: "MPS" in process.err)
    mark("told")
    process.finish()
    assert project.column("status") == ["done"]


@pytest.mark.parametrize(
    "settings",
    [{"pid_offset": 2**23}]
    + [
        {"figures": kind} for kind in (machine.ZERO_FIGURES, machine.NO_FIGURES, machine.NO_PROCESSES, machine.NO_LISTS)
    ],
    ids=["host pids", "zero", "unavailable", "no processes", "no lists"],
)
def test_where_nvml_cannot_attribute_memory_it_is_said_once_and_unknown_is_not_zero(project, gpus, settings):
    gpus.add()
    gpus.set(**settings)
    body = "def train(trial):\n    hold(GIB)\n    wait_for_mark('told')\n    return 1"
    process = project.start_study(body, "cv=2, gpu_memory='2GiB'")
    wait_for(lambda: BLIND in process.err)
    mark("told")
    assert process.finish().err.count(BLIND) == 1
    assert project.column("status") == ["done", "done"]
    assert project.trials()["peak_gpu_bytes"].isna().all()


def test_an_nvml_error_in_mid_run_does_not_end_it(project, gpus):
    gpus.add()
    body = """
        def train(trial):
            mark("started")
            wait_for_mark("told")
            if trial.fold == 1:
                hold(7 * GIB)
                hang()
            return 1
    """
    process = project.start_study(body, "cv=2, gpu_memory='6GiB'")
    wait_for_mark("started")
    gpus.set(query_error=15)
    wait_for(lambda: "NVML cannot read" in process.err)
    mark("told")
    wait_for(lambda: "done" in process.err)
    gpus.set(query_error=0)
    process.finish()
    assert project.column("status") == ["done", "gpu_oom"]


@pytest.mark.slow
def test_auto_measures_alone_then_packs_and_gives_more_room_when_needed(project, gpus):
    gpus.add(16 * GIB)
    body = """
        def train(trial):
            size = 3 * GIB if trial.fold == 3 else GIB
            if trial.fold and trial.attempt == 1:
                meet("packed", trial.fold, 3)
            hold(size)
            wait_until_seen(trial, "gpu", size)
            return len(marks("packed-*"))
    """
    process = project.study(body, "cv=4, gpu_memory='auto', fail_fast=True")
    table = project.trials()
    assert table[["attempts", "metrics.score"]].values.tolist() == [[1, 0], [1, 3], [1, 3], [2, 3]]
    assert "1.90 GiB (1.15 GiB for torch)" in process.err
    assert "gpu_oom" not in process.err


def test_auto_does_not_wait_for_a_margin_that_other_programs_will_never_leave(project, gpus):
    gpus.add()
    gpus.foreign(5.5 * GIB)
    body = "def train(trial):\n    hold(2 * GIB)\n    wait_until_seen(trial, 'gpu', 2 * GIB)\n    return 1"
    project.study(body, "cv=2, gpu_memory='auto'")
    assert project.trials()[["status", "attempts"]].values.tolist() == [["done", 1]] * 2


@pytest.mark.parametrize(
    ("card", "arguments"),
    [({}, "gpu_memory='6GiB'"), ({"mode": machine.EXCLUSIVE_PROCESS}, "")],
    ids=["full", "exclusive"],
)
def test_a_run_that_its_own_caller_would_block_for_ever_is_refused(project, gpus, monkeypatch, card, arguments):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus.add(**card))
    process = project.study(CARD + "\nif __name__ == '__main__':\n    hold(3 * GIB)", arguments, expected=1)
    assert "the calling process itself holds 3.00 GiB on GPU 0" in process.err
    assert not os.path.exists("run")


def test_a_wait_names_what_the_caller_holds_apart_from_other_programs(project, gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus.add())
    foreign = gpus.foreign(2 * GIB)
    process = project.start_study(CARD + "\nif __name__ == '__main__':\n    hold(3 * GIB)", "gpu_memory='4GiB'")
    assert "the calling process holds 3.00 GiB, and other programs hold 2.00 GiB" in project.wait_until_waiting()
    foreign.unlink()
    process.finish()


@pytest.mark.slow
def test_auto_fails_a_trial_only_once_it_had_the_whole_card(project, gpus):
    gpus.add()
    body = """
        def train(trial):
            hold(GIB)
            if trial.fold:
                raise RuntimeError("CUDA error: out of memory")
            wait_until_seen(trial, "gpu", GIB)
            return 1
    """
    project.study(body, "cv=2, gpu_memory='auto'")
    assert project.trials()[["status", "attempts"]].values.tolist() == [["done", 1], ["gpu_oom", 3]]


@pytest.mark.parametrize(
    ("settings", "enforcement"),
    [
        ({}, "NVML and allocator cap"),
        ({"pid_offset": 2**23}, "allocator cap only"),
        ({"figures": machine.NO_FIGURES}, "allocator cap only"),
    ],
)
def test_doctor(project, gpus, settings, enforcement):
    gpus.add()
    gpus.foreign(GIB)
    gpus.set(**settings)
    (card,) = json.loads(project.cli("doctor", "--json").out)["cards"]
    assert (card["free"], card["enforcement"]) == (7 * GIB, enforcement)
    shown = project.cli("doctor").out
    assert ("--pid=host" in shown) == bool(settings)
    assert all(part in shown for part in ("7.00 GiB", "Shared memory", "SLURM"))


def test_a_command_that_chooses_a_card_stays_on_its_lease(project, gpus):
    cards = [gpus.add(16 * GIB), gpus.add()]
    code = "import os; os.environ['CUDA_VISIBLE_DEVICES'] = '1'; from support.inside import *; "
    code += "mark('card', os.environ['CUDA_VISIBLE_DEVICES'])"
    assert "CUDA_VISIBLE_DEVICES=1" in project.cli("run", "--", sys.executable, "-c", code).err
    assert marks("card") == cards[:1]


@pytest.mark.parametrize("count", [0, 1])
def test_a_child_with_its_own_copy_of_the_variables_stays_on_the_lease(project, gpus, monkeypatch, count):
    _, second = gpus.add(), gpus.add()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    body = """
        import subprocess, sys
        def train(trial):
            code = "import os; print(os.environ['CUDA_VISIBLE_DEVICES'], end='')"
            own = os.environ | {"CUDA_VISIBLE_DEVICES": "0"}
            mark("card", repr(subprocess.check_output([sys.executable, "-c", code], env=own, text=True)))
            return 1
    """
    project.study(body, f"gpus={count}")
    assert marks("card") == [repr(second if count else "")]


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="a driver is installed")
def test_without_nvidias_driver_the_choice_of_cards_is_the_users(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    body = """
        def train(trial):
            given = os.environ["CUDA_VISIBLE_DEVICES"]
            os.environ["CUDA_VISIBLE_DEVICES"] = "3"
            mark("cards", given + os.environ["CUDA_VISIBLE_DEVICES"])
            return 1
    """
    project.study(body)
    assert marks("cards") == ["13"]


def test_no_gpus_hides_the_cards_whatever_the_task_sets(project, gpus):
    gpus.add()
    body = """
        def train(trial):
            given = os.environ["CUDA_VISIBLE_DEVICES"]
            os.environ["CUDA_VISIBLE_DEVICES"] = "0"
            mark("cards", [given, os.environ["CUDA_VISIBLE_DEVICES"]])
            return 1
    """
    project.study(body, "gpus=0")
    assert marks("cards") == ["['', '']"]


def test_a_program_that_gets_past_its_lease_is_still_held_to_its_budget(project, gpus):
    _, other = gpus.add(16 * GIB), gpus.add()
    words = [
        "env",
        "--unset=FOLDRUNNER_CARDS",  # which a program that is not Python ignores
        f"CUDA_VISIBLE_DEVICES={other}",
        sys.executable,
        "-c",
        "from support.inside import *; hold(GIB * 2); hang()",
    ]
    assert (
        "CUDA_VISIBLE_DEVICES" in project.cli("run", "--gpu-memory", "1g", "--out", "run", "--", *words, expected=1).err
    )
    assert project.column("status") == ["gpu_oom"]


@pytest.mark.slow
def test_a_lease_ends_while_the_runs_other_trials_go_on(project, gpus):
    gpus.add(), gpus.add()
    body = LINGERING.replace("return 1", "return trial.fold and len(wait_for_mark('card-0'))")
    first = project.start_study(body, "cv=2", name="first.py", out="first")
    wait_for(lambda: "done" in first.err)
    next((gpus.folder / "held").iterdir()).unlink()
    project.study(CARD)
    first.finish()
    assert project.column("status", "first") == ["done", "done"]
