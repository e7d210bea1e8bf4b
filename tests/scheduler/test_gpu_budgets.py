"""Budgets and placement, through the real pynvml and the stand-in driver."""

import json
import os
import sys

import pytest
from support import machine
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
    assert "peaked at 2.50 GiB, over its budget of 2.00 GiB" in process.finish().err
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
    assert "installed but does not work" in project.study(CARD, expected=1).err
    project.study(CARD, "gpus=0")
    assert marks("card-*") == [""]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gpu_memory='9GiB'", "9.00 GiB, which no card here can hold: 8.00 GiB (Stand-in), 4.00 GiB"),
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
    impatient = "\n    import foldrunner.scheduler.gpu_pool as g; g.RELEASE_PATIENCE_SECONDS = 1"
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
    wait_for(lambda: "killing an MPS client can harm" in process.err)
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


@pytest.mark.slow
def test_there_the_trials_own_readings_count(project, gpus):
    gpus.add()
    gpus.set(pid_offset=2**23)
    body = """
        def train(trial):
            figures = {"reserved_bytes.all.current": GIB}
            pretend_cuda_starts(8 * GIB, figures)
            wait_until_seen(trial, "gpu", GIB)
            figures["reserved_bytes.all.current"] = 3 * GIB
            hang()
    """
    project.study(body, "gpu_memory='2GiB'", expected=1)
    assert project.trials()[["status", "peak_gpu_bytes"]].values.tolist() == [["gpu_oom", 3 * GIB]]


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
def test_the_allocator_is_capped_under_the_budget_and_what_it_refuses_is_reported(project, gpus):
    gpus.add()
    body = """
        def train(trial):
            import torch
            figures = {"num_ooms": 0, "reserved_bytes.all.peak": 2 * GIB}  # cudaMallocAsync never counts
            fractions = pretend_cuda_starts(8 * GIB, figures)
            for batch in range(3):
                try:
                    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
                except RuntimeError:
                    if trial.fold == 1:
                        raise
            return fractions[0] * 8
    """
    process = project.study(body, "cv=2, gpu_memory='4GiB'")
    assert project.column("status") == ["done", "gpu_oom"]
    assert project.column("metrics.score")[0] == 3.25
    assert "[peak 2.00 GiB, budget 4.00 GiB]" in project.column("error")[1]
    assert "may have skipped batches" in process.err
    assert "(fold 0): 3" in process.err


@pytest.mark.slow
def test_what_only_cudnn_was_refused_neither_warns_nor_trains_again(project, gpus):
    gpus.add(16 * GIB)
    body = """
        def train(trial):
            import torch
            pretend_cuda_starts(16 * GIB, {"num_ooms": 2, "reserved_bytes.all.peak": GIB})
            return 1
    """
    assert "Warning" not in project.study(body, "cv=2, gpu_memory='auto', start_method='forkserver'").err
    assert project.column("attempts") == [1, 1]


@pytest.mark.slow
def test_errors_that_hide_a_lack_of_memory_reach_on_oom(project, gpus):
    gpus.add()
    body = """
        ERRORS = [
            ('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":830', 0),
            ("GET was unable to find an engine to execute this computation", 1),
            ("GET was unable to find an engine to execute this computation", 0),  # as on an old card
        ]
        def train(trial):
            import torch
            text, refusals = ERRORS[trial.fold]
            pretend_cuda_starts(8 * GIB, {"num_ooms": refusals})
            if trial.params["batch"] > 1:
                raise RuntimeError(text)
            return 1
    """
    project.study(body, "cv=3, params={'batch': 2}, on_oom=[{'batch': 1}], start_method='forkserver'")
    assert project.trials()[["status", "params.batch"]].values.tolist() == [["done", 1], ["done", 1], ["error", 2]]


@pytest.mark.slow
def test_torchrun_trials_get_two_cards_a_port_and_a_cap_per_rank(project, gpus):
    cards = [gpus.add(), gpus.add()]
    project.write("site/sitecustomize.py", "import os\nos.environ['THEIR_SITECUSTOMIZE'] = str(os.getpid())")
    os.environ["PYTHONPATH"] += os.pathsep + str(project.path / "site")
    project.write(
        "ddp.py",
        """
        import json, os, torch, torch.distributed as dist
        from foldrunner import current_trial
        from support.inside import *
        assert os.environ["THEIR_SITECUSTOMIZE"] == str(os.getpid())
        trial, rank = current_trial(), int(os.environ["LOCAL_RANK"])
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([rank * 2.0 + trial.fold])).backward()
        hold(1.5 * GIB, card=rank)
        meet("rank", f"{trial.fold}-{rank}", 4)
        wait_until_seen(trial, "gpu", 1.5 * GIB)
        facts = [os.environ["CUDA_VISIBLE_DEVICES"], os.environ["MASTER_PORT"], pretend_cuda_starts(8 * GIB, {})]
        mark(f"facts-{trial.fold}-{rank}", json.dumps(facts))
        trial.report(0, gradient=model.module.weight.grad)
        dist.destroy_process_group()
        """,
    )
    command = "[sys.executable, '-m', 'torch.distributed.run', '--nproc-per-node=2', 'ddp.py']"
    project.study(f"train = Command({command})", "cv=2, gpus=2, gpu_memory='2GiB'")
    assert project.trials()[["metrics.gradient", "peak_gpu_bytes"]].values.tolist() == [[1, 1.5 * GIB], [2, 1.5 * GIB]]
    visible, ports, caps = zip(*map(json.loads, marks("facts-*")), strict=True)
    assert all(sorted(one.split(",")) == sorted(cards) for one in visible)
    assert ports[0] == ports[1] != ports[2] == ports[3]
    assert caps == ({"0": 1.25 / 8}, {"1": 1.25 / 8}) * 2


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
    assert "needs more than 1.90 GiB, and runs again" in process.err
    assert "gpu_oom" not in process.err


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
def test_doctor(project, gpus, stand_in_library, monkeypatch, settings, enforcement):
    (gpus.folder / "libcuda.so.1").symlink_to(stand_in_library)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(gpus.folder), prepend=os.pathsep)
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
    assert "CUDA_VISIBLE_DEVICES=1, which is ignored" in project.cli("run", "--", sys.executable, "-c", code).err
    assert marks("card") == cards[:1]


def test_a_shell_that_gets_past_its_lease_is_still_held_to_its_budget(project, gpus):
    _, other = gpus.add(16 * GIB), gpus.add()
    words = [
        "env",
        f"CUDA_VISIBLE_DEVICES={other}",
        sys.executable,
        "-c",
        "from support.inside import *; hold(GIB * 2); hang()",
    ]
    assert "not leased to it" in project.cli("run", "--gpu-memory", "1g", "--out", "run", "--", *words, expected=1).err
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
