"""`pytest -m gpu`: the same promises, on the machine's own card, real or simulated, with a CUDA build of torch."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.inside import GIB, MIB, hang, mark, marks, meet, take_outside_torch, wait_until_seen

from foldrunner import RunFailed, run_folds

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("card")]


def allocate(trial, size):
    import torch

    return torch.ones(int(size), dtype=torch.uint8, device=trial.device)


def test_trials_share_a_card_and_their_peaks_are_measured():
    def train(trial):
        held = allocate(trial, 512 * MIB)
        meet("both", trial.fold, 2)
        wait_until_seen(trial, "gpu", 512 * MIB)
        return held[0]

    table = run_folds(train, cv=2, gpu_memory="2GiB").trials()
    assert table["metrics.score"].tolist() == [1, 1]
    assert table["peak_gpu_bytes"].between(512 * MIB, 2 * GIB).all()


def test_an_overrun_is_a_traceback_at_the_guilty_line():
    with pytest.raises(RunFailed) as caught:
        run_folds(lambda trial: allocate(trial, 3 * GIB)[0], gpu_memory="2GiB")
    row = caught.value.run.trials().iloc[0]
    assert row["status"] == "gpu_oom"
    assert "torch.ones(" in Path(row["log"]).read_text()


@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_a_caught_overrun_is_warned_of(backend, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"backend:{backend}")

    def train(trial):
        try:
            allocate(trial, 3 * GIB)
        except RuntimeError:
            return 1
        return 0

    assert run_folds(train, gpu_memory="2GiB").trials()["metrics.score"].tolist() == [1]


@pytest.mark.real_card
@pytest.mark.filterwarnings("error::foldrunner.FoldrunnerWarning")
def test_what_cudnn_catches_in_its_search_is_no_overrun(capsys):
    def train(trial):
        import torch

        torch.backends.cudnn.benchmark = True
        layer = torch.nn.Conv3d(32, 32, 3, padding=1, device=trial.device)
        images = torch.randn(2, 32, 64, 64, 64, device=trial.device, requires_grad=True)
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(400 * MIB / total)  # room for the tensors, and little else
        layer(images).sum().backward()
        return torch.cuda.memory_stats()["num_ooms"]

    (row,) = run_folds(train, gpu_memory="2GiB").trials().to_dict("records")
    assert (row["status"], row["attempts"]) == ("done", 1)
    with capsys.disabled():
        print(f"\nrefusals that cuDNN caught: {row['metrics.score']:.0f}")


@pytest.mark.real_card
@pytest.mark.parametrize("checkpoints", ["ours", "its own"])
def test_a_generator_state_that_is_restored_before_cuda_starts_wins(checkpoints):
    def train(trial):
        import torch

        own_file = trial.dir / "generator.pt"
        if checkpoints == "ours":
            torch.manual_seed(1)
            trial.load_checkpoint()
        elif own_file.exists():
            torch.cuda.set_rng_state(torch.load(own_file))
        if trial.attempt == 2:
            return torch.rand(1, device=trial.device)
        assert torch.cuda.initial_seed() == (1 if checkpoints == "ours" else trial.seed)
        torch.rand(1, device=trial.device)
        trial.save_checkpoint(1)
        torch.save(torch.cuda.get_rng_state(), own_file)
        mark("next", torch.rand(1, device=trial.device).item())
        os._exit(1)

    assert run_folds(train, retries=1).trials()["metrics.score"].tolist() == [float(marks("next")[0])]


def test_memory_past_the_allocator_cap_is_stopped_from_outside():
    def train(trial):
        take_outside_torch(3 * GIB)
        hang()

    with pytest.raises(RunFailed, match=r"over its budget of 2\.00 GiB"):
        run_folds(train, gpu_memory="2GiB", timeout=120)


def test_forked_loader_workers_and_a_command_under_the_cap(project):
    from foldrunner import Command

    project.write(
        "train.py",
        """
        import torch
        total = sum(batch.cuda().cpu() for batch in torch.utils.data.DataLoader(range(4), num_workers=2))
        print("total", total.item())
        torch.ones(3 * 2**30, dtype=torch.uint8, device="cuda")
        """,
    )
    with pytest.raises(RunFailed, match="CUDA out of memory") as caught:
        run_folds(Command([sys.executable, "train.py"]), gpu_memory="2GiB")
    assert "total 6" in Path(caught.value.run.trials()["log"][0]).read_text()


def test_doctor_knows_the_enforcement():
    shown = subprocess.run([sys.executable, "-m", "foldrunner", "doctor", "--json"], capture_output=True, check=True)
    assert json.loads(shown.stdout)["cards"][0]["enforcement"] in ("NVML and allocator cap", "allocator cap only")
