"""`pytest -m gpu`: measures and prints the facts that our constants rest on."""

import os
import sys
import time

import pytest
from support.inside import GIB, MIB, meet, wait_for, wait_for_mark

from foldrunner import run_folds
from foldrunner.core.scheduler.gpu_pool import RELEASE_PATIENCE_SECONDS
from foldrunner.core.scheduler.placement import CONTEXT_ALLOWANCE
from foldrunner.core.system.nvml import open_driver

pytestmark = [pytest.mark.gpu, pytest.mark.real_card, pytest.mark.usefixtures("card")]


@pytest.fixture
def show(capsys):
    def print_fact(text):
        with open_driver() as driver, capsys.disabled():
            print(f"\n{driver.cards[0].name}, driver {driver.version}: {text}")

    return print_fact


def free_bytes():
    with open_driver() as driver:
        return driver.read(driver.cards[0]).free


def test_the_size_of_a_context(show):
    def train(trial):
        import torch

        def outside_the_allocator():
            torch.cuda.synchronize()
            return free_at_first - free_bytes() - torch.cuda.memory_reserved()

        free_at_first = free_bytes()
        images = torch.ones(2, 1, 16, 16, 16, device=trial.device)
        sizes = {"bare": outside_the_allocator()}
        layers = torch.nn.Conv3d(1, 8, 3), torch.nn.BatchNorm3d(8), torch.nn.Flatten(), torch.nn.Linear(8 * 14**3, 2)
        network = torch.nn.Sequential(*layers).to(trial.device)
        network(images).sum().backward()
        torch.optim.Adam(network.parameters()).step()
        sizes["training"] = outside_the_allocator()
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
        torch.distributed.all_reduce(images)
        sizes["with NCCL"] = outside_the_allocator()
        torch.distributed.destroy_process_group()
        return sizes

    sizes = run_folds(train).summary().set_index("metric")["mean"]
    show(f"context in MiB: {(sizes // MIB).to_dict()}; the allowance is {CONTEXT_ALLOWANCE // MIB}")
    assert 0 < sizes["bare"] <= sizes["training"] <= CONTEXT_ALLOWANCE


def test_the_time_to_release_after_a_kill(project, show):
    free_at_first = free_bytes()
    code = "import torch; from support.inside import *; x = torch.ones(GIB, device='cuda'); x[0].item(); mark('held')"
    holder = project.start(sys.executable, "-c", f"{code}; hang()")
    wait_for_mark("held")
    assert free_bytes() < free_at_first - 4 * GIB
    holder.kill()
    killed = time.monotonic()
    wait_for(lambda: free_bytes() > free_at_first - 64 * MIB, RELEASE_PATIENCE_SECONDS)
    show(f"4 GiB were free {time.monotonic() - killed:.2f} s after a kill; a lease waits {RELEASE_PATIENCE_SECONDS} s")


def test_whether_packing_slows_trials_that_keep_the_card_busy(show):
    def train(trial):
        import torch

        matrix = torch.rand(4096, 4096, device=trial.device)
        (matrix @ matrix).sum().item()
        meet(f"together-{trial.params['at_once']}", os.getpid(), trial.params["at_once"])
        began = time.monotonic()
        for _ in range(500):
            product = matrix @ matrix
        product.sum().item()
        return time.monotonic() - began

    with open_driver() as driver, pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", driver.cards[0].uuid)
        alone = run_folds(train, params={"at_once": 1}, gpu_memory="2GiB")
        packed = run_folds(train, cv=2, params={"at_once": 2}, gpu_memory="2GiB")
    assert alone.ok and packed.ok
    ratio = packed.summary()["mean"][0] / alone.summary()["mean"][0]
    show(f"each of two trials that keep one card busy takes {ratio:.2f} times as long as one alone")
