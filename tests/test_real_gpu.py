"""`pytest -m gpu`: the same promises, on a real card with a CUDA build of torch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.inside import GIB, MIB, hang, meet, wait_until_seen

from foldrunner import FoldrunnerWarning, RunFailed, run_folds

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("real_card")]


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


def test_a_caught_overrun_is_warned_of():
    def train(trial):
        try:
            allocate(trial, 3 * GIB)
        except RuntimeError:
            return 1
        return 0

    with pytest.warns(FoldrunnerWarning, match="skipped batches"):
        assert run_folds(train, gpu_memory="2GiB").trials()["metrics.score"].tolist() == [1]


def test_memory_past_the_allocator_cap_is_stopped_from_outside():
    def train(trial):
        import torch

        torch.cuda.init()
        torch.cuda.set_per_process_memory_fraction(1.0)
        held = allocate(trial, 3 * GIB)
        hang()
        return held[0]

    with pytest.raises(RunFailed, match=r"over its budget of 2\.00 GiB"):
        run_folds(train, gpu_memory="2GiB", timeout=120)


def test_forked_loader_workers_and_a_command_under_the_cap(project):
    from foldrunner import Command

    project.write(
        "train.py",
        """
        import torch
        total = sum(batch.cuda() for batch in torch.utils.data.DataLoader(range(4), num_workers=2))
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
