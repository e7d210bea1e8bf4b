"""A trial that goes on from a checkpoint ends as an unbroken one does, and one that was stopped is never done."""

import os
import sys

import pytest

from foldrunner import Command, FoldrunnerWarning, RunFailed, run_folds


def break_once(trial, now=True):
    if now and trial.params["broken"] and trial.attempt == 1:
        os._exit(1)


def both_ways(train, *data, **options):
    """The metrics of a trial that was not broken, and of one that was."""
    run = run_folds(train, *data, params={"broken": [False, True]}, retries=1, start_method="forkserver", **options)
    table = run.trials()
    assert table["attempts"].tolist() == [1, 2]
    return table.filter(like="metrics.").to_dict("records")


@pytest.mark.parametrize("broken_at", [3, 4])
def test_the_last_reports_are_the_result_also_when_no_epoch_is_left(broken_at):
    def train(trial):
        for epoch in range(trial.load_checkpoint() or 0, 5):
            trial.save_checkpoint(epoch + 1)
            trial.report(epoch, loss=epoch, **{"dice": epoch} if epoch % 3 == 0 else {})
            break_once(trial, epoch == broken_at)
        trial.report(0, final=1)

    assert both_ways(train) == [{"metrics.loss": 4, "metrics.dice": 3, "metrics.final": 1}] * 2


def test_a_retry_from_the_start_inherits_no_report():
    def train(trial):
        trial.report(0, loss=1)
        if trial.params["broken"] and trial.attempt == 1:
            trial.report(1, stale=1)
        break_once(trial)

    assert both_ways(train) == [{"metrics.loss": 1}] * 2


@pytest.mark.slow
def test_generators_go_on_wherever_they_are_held():
    import numpy as np
    from monai.data import Dataset
    from monai.transforms import Compose, RandShiftIntensity

    def train(trial):
        import random

        import torch
        from monai.transforms import Compose

        def make_draw(generator):
            return lambda: generator.random()

        def fit(pipelines, draws):
            total, first = trial.load_checkpoint() or (0, 0)
            for epoch in range(first, 3):
                drawn = [pipelines["train"](torch.zeros(1, 1)), trial.train[0], torch.rand(1, generator=shuffler)]
                total = 2 * total + sum(map(float, drawn)) + sum(draw() for draw in draws)
                trial.save_checkpoint((total, epoch + 1))
                break_once(trial)
            return total

        shuffler = torch.Generator().manual_seed(1)
        pipelines = {side: Compose([RandShiftIntensity(1.0, prob=1.0)]) for side in ("val", "train")}
        return fit(pipelines, [make_draw(np.random.default_rng(2)), make_draw(random.Random(3))])

    data = Dataset([np.zeros((1, 1))] * 2, Compose([RandShiftIntensity(1.0, prob=1.0), np.sum]))
    unbroken, broken = both_ways(train, data, cv=[([0], [1])])
    assert unbroken == broken


def test_a_generator_that_is_made_too_late_to_be_restored_is_named():
    def train(trial):
        import random

        first = trial.load_checkpoint() or 0
        too_late = random.Random(0)
        for epoch in range(first, 4):
            for_one_epoch = random.Random(epoch)
            trial.report(epoch, loss=for_one_epoch.random() + too_late.random())
            trial.save_checkpoint(epoch + 1)
            break_once(trial)

    with pytest.warns(FoldrunnerWarning, match=r"warning:\n.*broken=True.*`too_late` began again[^\n]*$"):
        both_ways(train)


@pytest.mark.filterwarnings("error::foldrunner.FoldrunnerWarning")
def test_generators_in_odd_places_and_those_that_the_task_saves_or_uses_once():
    def train(trial):
        import collections
        import dataclasses
        import random

        def stream(generator):
            while True:
                yield generator.random()

        named = collections.namedtuple("Named", "generator")(random.Random(1))
        slotted = dataclasses.make_dataclass("Slotted", ["generator"], slots=True)(random.Random(2))
        running, for_hold_out = stream(random.Random(3)), random.Random(4)
        first, total, own = trial.load_checkpoint() or (0, 0, random.Random(5))
        hold_out = for_hold_out.random()
        for epoch in range(first, 5):
            total += named.generator.random() + slotted.generator.random() + next(running) + own.random()
            trial.save_checkpoint((epoch + 1, total, own))
            break_once(trial, epoch == 1)
        return {"total": total, "hold_out": hold_out}

    unbroken, broken = both_ways(train)
    assert unbroken == broken


def test_a_hold_out_that_changed_with_the_resume_is_named():
    def train(trial):
        import random

        for_hold_out = random.Random(4)
        first = trial.load_checkpoint() or 0
        hold_out = for_hold_out.random()
        for epoch in range(first, 3):
            trial.save_checkpoint(epoch + 1)
            break_once(trial)  # after one save, nothing shows whether the loop draws from it
        return hold_out

    with pytest.warns(FoldrunnerWarning, match="`for_hold_out`"):
        both_ways(train)


@pytest.mark.slow
def test_generators_of_the_parent_follow_the_trials_seed_unless_the_user_seeded_them():
    import numpy as np
    from monai.data import Dataset
    from monai.transforms import Compose, RandShiftIntensity

    pytest.importorskip("numpy", "2")  # before, a generator forgets in a pickle whether it was seeded

    def draws():
        own, unseeded = np.random.default_rng(5), np.random.default_rng()

        def train(trial):
            from monai.data import Dataset  # noqa: F401 (so that the fork server imports it)

            return {"data": trial.val[0].sum(), "unseeded": unseeded.random(), "own": own.random()}

        data = Dataset([np.zeros((1, 1))] * 2, Compose([Compose([RandShiftIntensity(1.0, prob=1.0)])]))
        return run_folds(train, data, cv=2, start_method="forkserver").trials().filter(like="metrics.")

    first, second = draws(), draws()
    assert first.equals(second)
    assert first.nunique().tolist() == [2, 2, 1]
    assert first["metrics.own"][0] == np.random.default_rng(5).random()


def train_and_keep_the_best(trial):
    """The score peaks in the third epoch of five."""
    import torch
    from ignite.engine import Events
    from monai.engines import SupervisedEvaluator, SupervisedTrainer
    from monai.handlers import CheckpointSaver, MeanAbsoluteError, ValidationHandler, from_engine

    from foldrunner.integrations.monai import TrialHandler

    def loader(label):
        return torch.utils.data.DataLoader([{"image": torch.ones(1, 1), "label": torch.full((1, 1), label)}])

    network = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(network.weight)
    style, folder = trial.params["style"], trial.dir / "best"
    name = None if style == "named by score" else "model.pt"
    saver = CheckpointSaver(
        str(folder), {"net": network}, save_key_metric=True, key_metric_negative_sign=True, key_metric_filename=name
    )
    error = {"error": MeanAbsoluteError(output_transform=from_engine(["pred", "label"]))}
    evaluator = SupervisedEvaluator("cpu", loader(3.0), network, key_val_metric=error, val_handlers=[saver])
    handlers = [] if style == "function" else [ValidationHandler(1, evaluator, exec_at_start=True)]
    sgd = torch.optim.SGD(network.parameters(), 1.0)
    trainer = SupervisedTrainer("cpu", 5, loader(9.0), network, sgd, torch.nn.L1Loss(), train_handlers=handlers)
    if style == "function":
        trainer.add_event_handler(Events.STARTED | Events.EPOCH_COMPLETED, lambda: evaluator.run(trainer.state.epoch))
    TrialHandler(trial, checkpoint_every=2).attach(trainer)
    trainer.add_event_handler(Events.EPOCH_STARTED(once=trial.params["broken_at"]), lambda: break_once(trial))
    trainer.run()
    (file,) = folder.iterdir()
    return {"best": torch.load(file)["weight"], "last": network.weight}


@pytest.mark.slow
def test_a_monai_trainer_leaves_the_same_best_model():
    params = {"style": ["handler", "function", "named by score"], "broken_at": [4, 5], "broken": True}
    table = run_folds(train_and_keep_the_best, params=params, retries=1, start_method="forkserver").trials()
    assert table[["attempts", "metrics.best", "metrics.last"]].values.tolist() == [[2, 3, 5]] * 6


GIVES_UP = """
import os, signal, sys
{setup}
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
print("Dice: 0.1")
os.kill(os.getpid(), signal.SIGTERM)
"""
OPTIMIZER = "import torch; torch.optim.SGD([torch.ones(1)], 1)"
LIGHTNING = """
import os, signal, torch, pytorch_lightning as pl
class Module(pl.LightningModule):
    def training_step(self, batch, index):
        print("Dice: 0.1")
        os.kill(os.getpid(), signal.SIGTERM)
    def configure_optimizers(self):
        return torch.optim.SGD([torch.ones(1)], 0.1)
pl.Trainer(max_epochs=2, barebones=True).fit(Module(), torch.utils.data.DataLoader(range(4)))
"""


@pytest.mark.parametrize(
    ("script", "line"),
    [
        pytest.param(GIVES_UP.format(setup=""), "exec {} train.py", id="the command itself"),
        pytest.param(GIVES_UP.format(setup=""), "{} train.py; true", id="under a shell"),
        pytest.param(GIVES_UP.format(setup=OPTIMIZER), "{} train.py & wait", id="a trainer in the background"),
        pytest.param(LIGHTNING, "{} train.py; true", id="Lightning", marks=pytest.mark.slow),
    ],
)
def test_a_command_that_exits_with_0_on_a_sigterm_is_not_done(project, script, line):
    project.write("train.py", script)
    with pytest.raises(RunFailed, match=r"crashed.*SIGTERM"):
        run_folds(Command(["sh", "-c", line.format(sys.executable)], metrics={"dice": "Dice: (.*)"}))


def test_a_helper_that_is_ended_by_sigterm_costs_nothing(project):
    project.write("server.py", GIVES_UP.format(setup=""))
    line = f"{sys.executable} server.py & wait; echo Dice: 0.9"
    assert run_folds(Command(["sh", "-c", line], metrics={"dice": "Dice: (.*)"})).summary()["mean"].tolist() == [0.9]
