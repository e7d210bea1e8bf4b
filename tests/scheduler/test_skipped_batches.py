"""A trial that catches torch's out-of-memory error and trains on is not done. The errors are raised by hand."""

import contextlib
import sys

import pytest

from foldrunner import Command, RunFailed, run_folds

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:Some trials ran out of memory")]


def forward(size):
    import torch

    if size > 1:
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")


def skip_batches(trial):
    trained = trial.load_checkpoint() or 0
    for step in range(3):
        with contextlib.suppress(RuntimeError):
            forward(trial.params["batch"] * bool(step))
            trained += 1
        trial.report(step, trained=trained)
        trial.save_checkpoint(trained)


def test_on_oom_acts_on_skipped_batches_and_their_checkpoint_is_not_used():
    run = run_folds(skip_batches, params={"batch": 2}, on_oom=[{"batch": 1}], progress=False)
    assert run.trials()[["metrics.trained", "attempts"]].to_numpy().tolist() == [[3, 2]]


def test_a_script_that_has_skipped_batches_starts_afresh_next_time(project):
    project.write(
        "train.py",
        """
        import os, sys, torch
        assert not os.listdir(sys.argv[1])
        torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1).step()
        try:
            if not os.path.exists("tried"):
                raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        except RuntimeError:
            os.mkdir("tried"), os.mkdir(sys.argv[1] + "/weights")
        print("Dice: 1")
        """,
    )
    command = Command([sys.executable, "train.py", "{dir}"], metrics={"dice": r"Dice: (\d)"})
    with pytest.raises(RunFailed, match=r"gpu_oom.*went on"):
        run_folds(command, out="run", progress=False)
    assert run_folds(command, out="run", progress=False).ok


def search_and_fall_back(trial):
    import torch

    for size in (4, 2, 1):
        next(iter(torch.utils.data.DataLoader(range(4), size)))
        with contextlib.suppress(RuntimeError):
            forward(size)
    trial.report(0, loss=1)
    with contextlib.suppress(RuntimeError), torch.no_grad():
        forward(2)
    trial.report(1, loss=0)


@pytest.mark.filterwarnings("error::foldrunner.FoldrunnerWarning")
def test_a_search_for_a_batch_size_and_a_fallback_in_inference_pass():
    assert run_folds(search_and_fall_back, progress=False).ok


def tune_with_lightning(trial):
    import pytorch_lightning as pl
    import torch
    from pytorch_lightning.demos.boring_classes import BoringModel

    class Model(BoringModel):
        batch_size = 1

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.rand(64, 32), self.batch_size)

        def training_step(self, batch, index):
            forward(len(batch) // 4)
            return super().training_step(batch, index)

    model = Model()
    trainer = pl.Trainer(max_epochs=1, limit_val_batches=0, logger=False, default_root_dir=trial.dir)
    pl.tuner.Tuner(trainer).scale_batch_size(model)
    trainer.fit(model)
    return model.batch_size


@pytest.mark.slow
def test_lightnings_search_for_a_batch_size_passes():
    assert run_folds(tune_with_lightning, progress=False).trials()["metrics.score"].tolist() == [4]
