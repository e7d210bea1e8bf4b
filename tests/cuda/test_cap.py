"""torch's real allocator under a budget, on simulated cards of 8 GiB: its cap, its cache and its errors."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from support.inside import GIB, MIB, marks, wait_for
from support.simulated_card import CONTEXT, NO_PROCESSES

from foldrunner.core.store.folder import RunFolder
from foldrunner.memory.timeline import read_timeline

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]
BACKENDS = ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"]


def outcomes(project):
    return project.trials()[["status", "attempts"]].values.tolist()


def contexts(cuda):
    """The cards on which each process has had a context."""
    by_process = {}
    for path in (cuda.folder / "held").iterdir():
        by_process.setdefault(path.suffix, []).append(int(path.stem))
    return sorted(map(sorted, by_process.values()))


def test_an_error_that_is_caught_before_training_passes_and_an_uncaught_one_shows_torchs_share(project):
    body = """
        def train(trial):
            fits = tensor(3.2 * GIB)
            for batch in range(3):
                try:
                    tensor(100 * MIB)
                except RuntimeError:
                    if trial.fold == 1:
                        raise
            return 1
    """
    process = project.study(body, "cv=2, gpu_memory='4GiB'")
    assert project.column("status") == ["done", "gpu_oom"]
    assert "budget 4.00 GiB (3.25 GiB for torch)" in project.column("error")[1]
    assert "4.00 GiB (3.25 GiB for torch)" in project.column("diagnosis")[1]
    assert "skipped batches" not in process.err


HOARDING = """
    def hoard():
        # Each is larger than all before, so torch reuses none and fills its cap with them.
        for step in range(40):
            tensor((100 + 10 * step) * MIB)
            time.sleep(0.1)
"""


@pytest.mark.parametrize("backend", BACKENDS)
def test_cache_beside_a_librarys_memory_is_given_back(project, monkeypatch, backend):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", backend)
    body = """
    def train(trial):
        tensor(3 * GIB)
        take_outside_torch(2 * GIB)
        wait_for(lambda: sys.modules["torch"].cuda.memory_reserved() < GIB)
        hoard()
        return 1
    """
    assert "Warning" not in project.study(HOARDING + body, "gpu_memory='4GiB'").err
    assert outcomes(project) == [["done", 1]]


def test_the_cap_makes_room_for_a_library_so_that_cache_stays_within_the_budget(project):
    body = """
    def train(trial):
        import torch
        take_outside_torch(GIB)
        hoard(), hoard()
        return torch.cuda.get_per_process_memory_fraction() * 8 * GIB
    """
    project.study(HOARDING + body, "gpu_memory='4GiB'")
    room = 4 * GIB - GIB - CONTEXT
    assert room - 64 * MIB < project.column("metrics.score")[0] < room + 490 * MIB  # over by less than one tensor


def test_room_that_a_library_has_given_back_is_torchs_again(project):
    body = """
        def train(trial):
            import torch
            for epoch in range(2):
                tensor(3 * GIB)
                give_back = take_outside_torch(2 * GIB)
                wait_for(lambda: torch.cuda.memory_reserved() == 0)
                give_back()
            return 1
    """
    project.study(body, "gpu_memory='4GiB'")
    assert outcomes(project) == [["done", 1]]


def test_processes_that_share_a_card_give_back_their_cache(project):
    body = """
    def work(rank):
        held = tensor(1.5 * GIB if rank == 0 else MIB)
        meet("held", rank, 2)
        hoard()

    def train(trial):
        import torch
        torch.multiprocessing.spawn(work, nprocs=2)
        return 1
    """
    project.study(HOARDING + body, "gpu_memory='4GiB'")
    assert outcomes(project) == [["done", 1]]


def test_tensors_that_do_not_fit_beside_a_library_are_stopped(project):
    body = "def train(trial):\n    held = tensor(2 * GIB)\n    take_outside_torch(2 * GIB)\n    hang()"
    project.study(body, "gpu_memory='4GiB'", expected=1)
    assert outcomes(project) == [["gpu_oom", 1]]
    assert "over its budget of 4.00 GiB (3.25 GiB for torch)" in project.column("error")[0]


@pytest.mark.parametrize(("own", "cap"), [(0.9, 2.25), (0.125, 1), ("variable", 1)])
def test_a_scripts_own_fraction_lowers_the_cap_and_never_lifts_it(project, monkeypatch, own, cap):
    if own == "variable":
        monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "per_process_memory_fraction:0.125")
    line = "" if own == "variable" else f"set_per_process_memory_fraction({own})"
    body = f"""
        from torch.cuda import set_per_process_memory_fraction
        def train(trial):
            {line}
            fits = tensor({cap} * GIB - 10 * MIB)
            mark("fitted")
            tensor(20 * MIB)
    """
    project.study(body, "gpu_memory='3GiB'", expected=1)
    assert marks("fitted") and f"({cap:.2f} GiB for torch)" in project.column("error")[0]


# The most that fits on the current card, in steps of 256 MiB.
FILLING = """
    import json, os, torch
    from support.inside import *

    def fill(name):
        held = []
        try:
            while True:
                held.append(tensor(256 * MIB))
        except torch.OutOfMemoryError:
            mark(f"filled-{name}", 256 * len(held))

    def rank_main(rank):
        torch.cuda.set_device(rank)
        fill(rank)
"""


@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])  # only the second needs a context to be capped
@pytest.mark.parametrize(
    ("main", "expected"),
    [
        pytest.param("torch.multiprocessing.spawn(rank_main, nprocs=2)", [[0], [1]], id="ranks"),
        pytest.param("rank_main(0), rank_main(1)", [[0, 1]], id="one process"),
        pytest.param("rank_main(1)", [[1]], id="second card"),
    ],
)
@pytest.mark.parametrize("front", [("run", "--gpus", "2"), ("diagnose",)], ids=["run", "diagnose"])
def test_each_card_in_use_is_capped_and_no_other_gets_a_context(
    project, cuda, monkeypatch, backend, main, expected, front
):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"backend:{backend}")
    project.write("train.py", f"{FILLING}\n    if __name__ == '__main__':\n        {main}")
    project.cli(*front, "--gpu-memory", "2GiB", "--", sys.executable, "train.py")
    assert marks("filled-*") == ["1280"] * sum(map(len, expected))
    assert contexts(cuda) == expected


def test_torchrun_trials_get_two_cards_a_port_and_a_cap_per_rank(project, cuda):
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
        torch.cuda.set_device(rank)
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([rank * 2.0 + trial.fold])).backward()
        held = tensor(GIB)
        meet("rank", f"{trial.fold}-{rank}", 4)
        wait_until_seen(trial, "gpu", GIB)
        cap = torch.cuda.get_per_process_memory_fraction() * 8
        facts = [os.environ["CUDA_VISIBLE_DEVICES"], os.environ["MASTER_PORT"], cap]
        mark(f"facts-{trial.fold}-{rank}", json.dumps(facts))
        trial.report(0, gradient=model.module.weight.grad)
        dist.destroy_process_group()
        """,
    )
    command = "[sys.executable, '-m', 'torch.distributed.run', '--nproc-per-node=2', 'ddp.py']"
    project.study(f"train = Command({command})", "cv=2, gpus=2, gpu_memory='2GiB'")
    assert project.column("metrics.gradient") == [1, 2]
    assert project.column("peak_gpu_bytes") == [GIB + CONTEXT] * 2
    visible, ports, caps = zip(*map(json.loads, marks("facts-*")), strict=True)
    assert all(sorted(one.split(",")) == sorted(cuda.uuids) for one in visible)
    assert ports[0] == ports[1] != ports[2] == ports[3]
    assert caps == (1.25,) * 4


def test_auto_learns_the_need_and_not_the_cache(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    body = """
        def train(trial):
            import torch
            for step in range(12):
                tensor((250 + 50 * step) * MIB)
            wait_until_seen(trial, "gpu", torch.cuda.memory_reserved())
            torch.cuda.reset_peak_memory_stats()
            if trial.fold:
                meet("packed", trial.fold, 3)
            return 1
    """
    project.study(body, "cv=4, gpu_memory='auto'")
    assert outcomes(project) == [["done", 1]] * 4
    assert project.column("peak_gpu_bytes")[0] > 6 * GIB


def test_auto_learns_what_libraries_hold_although_nvml_misses_the_peak(project):
    body = """
        def train(trial):
            take_outside_torch(1.5 * GIB)
            wait_for(lambda: any(one.cards and one.cards[0].outside_torch > GIB for one in trial._folder.accounts()))
            for step in range(8):
                tensor((250 + 50 * step) * MIB)
            sys.modules["torch"].cuda.empty_cache()
            return trial._spec.gpu_budget or 0
    """
    project.study(body, "cv=2, gpu_memory='auto'")
    assert project.column("metrics.score")[1] > 1.5 * GIB + CONTEXT + 600 * MIB


def test_a_refusal_that_no_python_code_caught_neither_warns_nor_trains_again(project):
    body = """
        def train(trial):
            import torch
            torch._C._cuda_memoryStats = lambda card, plain=torch._C._cuda_memoryStats: plain(card) | {"num_ooms": 2}
            tensor(GIB)  # as after cuDNN has tried out algorithms, which the simulated one never does
            return 1
    """
    assert "Warning" not in project.study(body, "cv=2, gpu_memory='auto', start_method='forkserver'").err
    assert project.column("attempts") == [1, 1]


def test_errors_that_hide_a_lack_of_memory_reach_on_oom(project):
    body = """
        ERRORS = [
            ('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":830', MIB),
            ("GET was unable to find an engine to execute this computation", 9 * GIB),
            ("GET was unable to find an engine to execute this computation", MIB),  # as on an old card
        ]
        def train(trial):
            import contextlib, torch
            text, workspace = ERRORS[trial.fold]
            if trial.params["batch"] > 1:
                with contextlib.suppress(torch.OutOfMemoryError):
                    tensor(workspace)
                raise RuntimeError(text)
            return 1
    """
    project.study(body, "cv=3, params={'batch': 2}, on_oom=[{'batch': 1}], start_method='forkserver'")
    assert project.trials()[["status", "params.batch"]].values.tolist() == [["done", 1], ["done", 1], ["error", 2]]


def test_a_pluggable_allocator_breaks_nothing(project):
    project.write(
        "plug.c",
        """
        int cudaMalloc(void **, unsigned long), cudaFree(void *);
        void *take(unsigned long size, int device, void *stream) { void *got; cudaMalloc(&got, size); return got; }
        void give(void *got, unsigned long size, int device, void *stream) { cudaFree(got); }
        """,
    )
    project.start("cc", "-shared", "-fPIC", "-o", "plug.so", "plug.c").finish()
    body = """
        def train(trial):
            import torch
            torch.cuda.change_current_allocator(torch.cuda.memory.CUDAPluggableAllocator("./plug.so", "take", "give"))
            held = tensor((3 if trial.fold else 1) * GIB)
            for step in range(20):
                trial.report(step, loss=1)
            trial.save_checkpoint(held[:0].clone())
            return hang() if trial.fold else 1
    """
    project.study(body, "cv=2, gpu_memory='2GiB'")
    assert project.column("status") == ["done", "gpu_oom"]
    assert Path(project.column("log")[0]).read_text() == ""


def test_an_attempt_has_a_timeline_from_outside_and_inside(project, cuda, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    cuda.foreign(100 * MIB)
    body = """
        def train(trial):
            held = tensor(100 * MIB)
            tensor(200 * MIB)
            wait_until_seen(trial, "gpu", 700 * MIB)
            trial.report(5, loss=1)
    """
    project.study(body, "gpu_memory='2GiB'")
    timeline = read_timeline(RunFolder("run").trial(project.column("trial")[0]).attempt(1))
    at_step = {name: (one.buckets[0].first, one.buckets[0].high / MIB) for name, one in timeline.by_step.items()}
    assert [at_step[name] for name in ("allocated", "reserved", "gpu")] == [(5, 100), (5, 300), (5, 700)]
    assert at_step["ram"][1] > 50
    assert 100 * MIB in [bucket.high for bucket in timeline.by_seconds["gpu_others"].buckets]
    assert timeline.gpu_budget == 2 * GIB


def test_where_nvml_lists_no_process_the_trials_own_readings_count(project, cuda):
    cuda.set(figures=NO_PROCESSES)
    body = """
        def work(rank):
            held = tensor(1.2 * GIB)
            hang()

        def train(trial):
            import torch
            torch.multiprocessing.spawn(work, nprocs=2)
    """
    project.study(body, "gpu_memory='2GiB'", expected=1)
    assert project.column("status") == ["gpu_oom"]
    assert project.column("peak_gpu_bytes")[0] == pytest.approx(2.4 * GIB, rel=0.01)


def test_there_a_trial_is_counted_once_also_by_another_run(project, cuda, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    cuda.set(figures=NO_PROCESSES)
    body = "def train(trial):\n    held = tensor(3 * GIB)\n    meet('both', os.getpid(), 2)\n    return 1"
    first = project.start_study(body, "gpu_memory='50%'", name="first.py", out="first")
    wait_for(lambda: marks("both-*"))
    project.study(body, "gpu_memory='50%'")
    first.finish()


@pytest.mark.parametrize("figures", [0, NO_PROCESSES], ids=["listed", "container"])
def test_the_callers_cache_is_released_and_its_tensors_are_named(project, cuda, monkeypatch, figures):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    cuda.set(figures=figures)
    project.write(
        "notebook.py",
        """
        from foldrunner import run_folds
        from support.inside import *

        def train(trial):
            return len(tensor(5 * GIB))

        if __name__ == "__main__":
            run_folds(train, debug=True)
            run_folds(train, gpu_memory="6GiB", out="run")
            kept = tensor(5 * GIB)
            run_folds(train, gpu_memory="6GiB", out="refused")
        """,
    )
    assert re.search(r"calling process.*5\.39 GiB", project.python("notebook.py", expected=1).err)
    assert outcomes(project) == [["done", 1]]
