"""An Optuna study over a Lightning model, which a callback prunes."""

import optuna
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

try:
    from optuna_integration import PyTorchLightningPruningCallback as Pruning
except ImportError:

    class Pruning(pl.Callback):
        def __init__(self, trial, monitor):
            self.trial, self.monitor = trial, monitor

        def on_validation_end(self, trainer, module):
            self.trial.report(trainer.callback_metrics[self.monitor].item(), trainer.current_epoch)
            if self.trial.should_prune():
                raise optuna.TrialPruned


class Regressor(pl.LightningModule):
    def __init__(self, width, lr):
        super().__init__()
        self.lr = lr
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Tanh(), torch.nn.Linear(width, 1))

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def objective(trial, loader):
    model = Regressor(trial.suggest_int("width", 2, 16), trial.suggest_float("lr", 1e-4, 1e-1, log=True))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    trainer = pl.Trainer(max_epochs=3, accelerator="cpu", callbacks=[Pruning(trial, "val_loss")], **quiet)
    trainer.fit(model, loader, loader)
    return trainer.callback_metrics["val_loss"].item()


torch.manual_seed(0)
x = torch.randn(64, 4)
loader = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), 16, shuffle=True)
sampler, pruner = optuna.samplers.TPESampler(seed=0, n_startup_trials=2), optuna.pruners.MedianPruner(1)
study = optuna.create_study(sampler=sampler, pruner=pruner)
study.optimize(lambda trial: objective(trial, loader), n_trials=4)
for trial in study.trials:
    print("score", trial.state.name, trial.params, trial.value, trial.intermediate_values)
