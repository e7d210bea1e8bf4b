"""TrialHandler on MONAI and Ignite engines."""

import pickle
from pathlib import Path

import pytest

from foldrunner import FoldrunnerError, run_folds
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.trial.trial import Restart


def supervised(handlers):
    import torch
    from monai import transforms
    from monai.data import DataLoader, Dataset
    from monai.engines import SupervisedEvaluator, SupervisedTrainer
    from monai.handlers import LrScheduleHandler, MeanAbsoluteError, ValidationHandler, from_engine
    from monai.utils import set_determinism

    set_determinism(7)
    cases = [{"image": torch.randn(1, 4), "label": torch.randn(1, 1)} for _ in range(8)]
    noise = transforms.Compose([transforms.RandGaussianNoised("image", 0.7), transforms.RandFlipd("image", 0.5)])
    network = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    adam = torch.optim.Adam(network.parameters(), lr=0.1)
    error = MeanAbsoluteError(output_transform=from_engine(["pred", "label"]))
    evaluator = SupervisedEvaluator("cpu", DataLoader(Dataset(cases)), network, key_val_metric={"error": error})
    loader = DataLoader(Dataset(cases, noise), batch_size=4, shuffle=True, generator=torch.Generator().manual_seed(1))
    schedule = LrScheduleHandler(torch.optim.lr_scheduler.StepLR(adam, 3, 0.5), print_lr=False)
    handlers = [*handlers, ValidationHandler(1, evaluator), schedule]
    return SupervisedTrainer("cpu", 5, loader, network, adam, torch.nn.MSELoss(), train_handlers=handlers), evaluator


def outcome(trainer, evaluator):
    weights = sum(part.double().sum() for part in trainer.network.parameters()).item()
    return {"weights": weights, "best": evaluator.state.best_metric, "best_epoch": evaluator.state.best_metric_epoch}


def train(trial):
    from ignite.engine import Events

    from foldrunner.integrations.monai import TrialHandler

    unbroken = supervised([])
    unbroken[0].run()
    trainer, evaluator = supervised([TrialHandler()])
    trainer.add_event_handler(Events.EXCEPTION_RAISED, lambda engine, error: print("swallowed"))
    trainer.add_event_handler(
        Events.EPOCH_STARTED(once=2), lambda: trial._folder.update_control(restart="it was asked to")
    )
    trainer.run()
    return outcome(trainer, evaluator) | {f"unbroken_{name}": value for name, value in outcome(*unbroken).items()}


@pytest.mark.slow
def test_a_restarted_supervised_trainer_equals_an_unbroken_one():
    run = run_folds(train, cpus=1)
    (row,) = run.trials().to_dict("records")
    for name in ("weights", "best", "best_epoch"):
        assert row[f"metrics.{name}"] == row[f"metrics.unbroken_{name}"]
    attempts = RunFolder(run.dir).trial(row["trial"]).attempts()
    validated = [[report.step for report in one.reports() if "error" in report.metrics] for one in attempts]
    assert validated == [[2, 4], [6, 8, 10]]
    assert all("loss" in report.metrics for report in attempts[0].reports())
    assert "exception" not in Path(attempts[0].log).read_text()


class TrialInMemory:
    """Lets the cases below do without a process each."""

    def __init__(self, saved=None, restart_at=None):
        self.saved, self.restart_at, self.reports = saved, restart_at, []

    def report(self, step, **metrics):
        self.reports.append((step, metrics))

    def load_checkpoint(self):
        return self.saved and pickle.loads(self.saved)

    def save_checkpoint(self, state):
        self.saved = pickle.dumps(state)
        if self.reports[-1][0] == self.restart_at:
            raise Restart


class Counter:
    total = 0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def count(trial, stop_at=99, **options):
    from ignite.engine import Engine, Events

    from foldrunner.integrations.monai import TrialHandler

    counter = Counter()

    def step(engine, batch):
        counter.total += batch
        return counter.total

    engine = Engine(step)
    TrialHandler(trial, **({"save": {"counter": counter}} | options)).attach(engine)
    engine.add_event_handler(Events.EPOCH_COMPLETED(once=stop_at), engine.terminate)
    engine.run([1, 2], max_epochs=3)
    return counter.total


@pytest.mark.parametrize(
    ("restart_at", "stop_at", "total"), [(2, 99, 9), (6, 99, 9), (4, 2, 6)], ids=["midway", "at the end", "early stop"]
)
def test_a_plain_ignite_engine_goes_on(restart_at, stop_at, total):
    first = TrialInMemory(restart_at=restart_at)
    with pytest.raises(Restart):
        count(first, stop_at)
    second = TrialInMemory(first.saved)
    assert count(second, stop_at) == total
    assert second.reports[0][0] >= restart_at
    assert second.reports[-1][1] == {"loss": total}


def test_what_could_not_be_resumed_is_refused():
    with pytest.raises(FoldrunnerError, match="save="):
        count(TrialInMemory(), save={})
    trial = TrialInMemory()
    count(trial)
    with pytest.raises(FoldrunnerError, match="another TrialHandler"):
        count(trial)
    assert count(trial, save={}, checkpoint_every=None) == 9
