"""Checkpoints and restarts with CUDA tensors, on simulated cards of 8 GiB."""

import sys

import pytest
from support.inside import marks

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]


def outcomes(project):
    return project.trials()[["status", "attempts"]].values.tolist()


@pytest.mark.parametrize(
    "epoch",
    [
        pytest.param("tensor((100 + 60 * epoch) * MIB)", id="cache that fills the cap"),
        pytest.param("tensor(2.1 * GIB if epoch % 3 == 2 else 900 * MIB)", id="validation"),
    ],
)
def test_what_does_not_pile_up_restarts_nothing(project, epoch):
    body = f"""
        def train(trial):
            import torch
            for epoch in range(trial.load_checkpoint() or 0, 12):
                {epoch}
                wait_for(lambda: trial._folder.control().peaks.get("gpu", 0) >= torch.cuda.memory_reserved())
                trial.save_checkpoint(epoch + 1)
            return 1
    """
    project.study(body, "gpu_memory='3GiB'")
    assert outcomes(project) == [["done", 1]]


def test_a_leak_on_the_emptier_card_restarts_the_trial_in_time(project):
    body = """
        def train(trial):
            import torch
            steady, kept = tensor(1.24 * GIB, "cuda:0"), []
            for epoch in range(trial.load_checkpoint() or 0, 20):
                kept.append(tensor(100 * MIB, "cuda:1"))
                trial.save_checkpoint(epoch + 1)
            return 1
    """
    process = project.study(body, "gpus=2, gpu_memory='2GiB'")
    assert outcomes(project) == [["done", 2]]
    assert "of the 1.25 GiB that torch may use" in process.err


def test_every_rank_gets_the_checkpoint_on_the_cpu(project, cuda):
    project.write(
        "train.py",
        """
        import os, torch, torch.distributed as dist
        from foldrunner import current_trial
        from support.inside import mark
        trial, rank = current_trial(), int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(rank)
        dist.init_process_group("gloo")
        if state := trial.load_checkpoint():
            mark(f"loaded-{rank}", f"{state['weights'].device} {state['weights'].tolist()}")
        trial.report(0, score=1)
        trial.save_checkpoint({"weights": torch.tensor([7]).cuda()})
        dist.barrier()
        os._exit(trial.attempt == 1)
        """,
    )
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "train.py"]
    project.cli("run", "--gpus", "2", "--retries", "1", "--", *launch)
    assert marks("loaded-*") == ["cpu [7]"] * 2
    assert len(list((cuda.folder / "held").iterdir())) == 4  # one context for each rank of each attempt


def test_a_state_that_comes_back_unchanged_is_no_progress(project):
    body = """
        def train(trial):
            import torch
            state = trial.load_checkpoint()
            trial.save_checkpoint((torch.tensor([7]) if state is None else state).cuda())
            tensor(9 * GIB)
    """
    project.study(body, expected=1)
    assert outcomes(project) == [["gpu_oom", 2]]


@pytest.mark.parametrize(("skips_a_batch", "begins_at"), [(False, "4"), (True, "0")])
def test_more_room_keeps_a_checkpoint_unless_a_batch_was_skipped_before_it(project, skips_a_batch, begins_at):
    body = f"""
        def train(trial):
            import contextlib, torch
            first = trial.load_checkpoint() or 0
            mark(f"began-{{trial.fold}}-{{trial.attempt}}", first)
            for epoch in range(first, 5):
                if trial.fold and epoch == 1 and {skips_a_batch}:
                    with contextlib.suppress(torch.OutOfMemoryError):
                        tensor(1500 * MIB)
                tensor((1500 if trial.fold and epoch == 4 else 500) * MIB)
                trial.save_checkpoint(epoch + 1)
            return 1
    """
    project.study(body, "cv=2, gpu_memory='auto'")
    assert marks("began-1-*") == ["0", begins_at]
    assert outcomes(project) == [["done", 1], ["done", 2]]


MONAI_TRAINER = """
    import torch
    from monai.engines import SupervisedTrainer
    from monai.losses import DiceLoss
    from monai.networks.nets import UNet
    from foldrunner.integrations.monai import TrialHandler

    def new_trainer(device, lr, epochs, handlers=()):
        unet = UNet(3, 1, 2, channels=(16, 32, 64, 256), strides=(2, 2, 2), num_res_units=2).to(device)
        cases = [{"image": torch.zeros(1, 32, 32, 32), "label": torch.zeros(1, 32, 32, 32)}] * 8
        loader = torch.utils.data.DataLoader(cases, batch_size=2)
        adam, loss = torch.optim.Adam(unet.parameters(), lr, fused=True), DiceLoss(sigmoid=True, to_onehot_y=True)
        return SupervisedTrainer(device, epochs, loader, unet, adam, loss, train_handlers=handlers)
"""


def test_a_resumed_monai_trainer_peaks_no_higher_than_an_unbroken_one(project):
    body = """
    def train(trial):
        trainer = new_trainer(trial.device, 1e-3, 4, [TrialHandler(trial)])
        if trial.fold and trial.attempt == 1:
            trainer.add_event_handler(Events.EPOCH_STARTED(once=3), lambda: os._exit(1))
        trainer.run()
        return torch.cuda.max_memory_allocated()
    """
    project.study("\n    from ignite.engine import Events" + MONAI_TRAINER + body, "cv=2, retries=1")
    assert outcomes(project) == [["done", 1], ["done", 2]]
    unbroken, resumed = project.column("metrics.score")
    assert resumed <= 1.02 * unbroken


def test_the_readmes_call_packs_monai_unets_with_no_warning_and_no_restart(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    project.write("cases.csv", "case,patient\n" + "".join(f"{case},p{case // 2}\n" for case in range(20)))
    body = """
    def train(trial):
        assert len(trial.train) == 16
        trainer = new_trainer(trial.device, trial.params["lr"], 3, [TrialHandler(trial, loss=lambda _: 1)])
        meet("packed", trial.id, 3)
        trainer.run()
        return {"dice": trial.params["lr"]}
    """
    arguments = "'cases.csv', cv=5, groups='patient', params={'lr': [1e-3, 1e-4]}, gpu_memory='2.5GiB'"
    process = project.study(MONAI_TRAINER + body, arguments)
    assert outcomes(project) == [["done", 1]] * 10
    assert "Warning" not in process.err
    assert not any(text.startswith("leak") for text in project.column("diagnosis"))
