"""Reports, checkpoints and restarts for a Lightning `Trainer`, from `lightning` or `pytorch_lightning`."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from foldrunner.core.options.checks import public
from foldrunner.core.trial.metrics import as_number
from foldrunner.core.trial.trial import Trial, current_trial
from foldrunner.integrations.trainer_saves import TrainerSaves, check_intervals

__all__ = ["TrialCallback"]

_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}


def _callback_base() -> Any:
    """Makes a base class from the `Callback` of each Lightning package in use, or else of one that is installed."""
    names = [name for name in _PACKAGES.values() if name in sys.modules]
    if not names:
        names = [name for package, name in _PACKAGES.items() if importlib.util.find_spec(package)][:1]
    if not names:
        raise ModuleNotFoundError('TrialCallback needs Lightning: pip install "foldrunner-cv[lightning]"')
    return type("Callback", tuple(importlib.import_module(name).Callback for name in names), {})


class TrialCallback(_callback_base()):  # type: ignore[misc]
    """Reports the loss and all that the model logs, saves a checkpoint between epochs, and resumes from it.

    Args:
        trial: By default, `current_trial()`.
        report_every: Optimizer steps between two reports of the loss. The step is always `global_step`.
        checkpoint_every: Epochs between two checkpoints, or `None` for reports alone.

    Example:
        >>> from foldrunner.integrations.lightning import TrialCallback
        >>> callback = TrialCallback(trial)
        >>> pl.Trainer(max_epochs=10, callbacks=[callback]).fit(module, batches, ckpt_path=callback.checkpoint)
    """

    @public
    def __init__(self, trial: Trial | None = None, *, report_every: int = 1, checkpoint_every: int | None = 1) -> None:
        check_intervals(report_every=report_every or 0, checkpoint_every=checkpoint_every)
        self._trial = trial or current_trial()
        self._report_every, self._checkpoint_every = report_every, checkpoint_every
        self._saves = TrainerSaves(self._trial, "trainer.fit(..., ckpt_path=callback.checkpoint)")
        self._reported: dict[str, Any] = {}
        self._last_step = 0
        self._has_begun = self._is_saving = False

    @property
    def checkpoint(self) -> str | None:
        """For `fit(ckpt_path=...)`: the trial's latest save, or `None` before there is one."""
        path = self._saves.latest() if self._checkpoint_every else None
        return str(path) if path else None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # First, to save before any other callback has begun the next epoch.
        trainer.callbacks = [self, *(callback for callback in trainer.callbacks if callback is not self)]
        if stage == "fit" and self._checkpoint_every and (own := self._saves.in_use()):
            _load_in_full(trainer.strategy, own)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        # At an epoch's end, early stopping, ModelCheckpoint and plateau schedulers would all come after a save.
        self._report_logged(trainer)
        self._last_step = trainer.global_step
        if not self._checkpoint_every:
            return
        if not self._has_begun:
            self._has_begun = True
            if self._saves.begin(trainer.global_step):
                _go_on_as_if_unbroken(trainer.fit_loop)
        elif trainer.current_epoch % self._checkpoint_every == 0:
            self._saves.save(trainer.global_step, lambda folder: self._write(trainer, folder / "last.ckpt"))

    def _write(self, trainer: Any, path: Path) -> Path:
        self._is_saving = True
        try:
            trainer.save_checkpoint(path, weights_only=False)
        finally:
            self._is_saving = False
        return path

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._is_saving:  # the new epoch has been counted, and would pass for one that was interrupted
            for progress in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
                progress["ready"] = progress["started"]

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        step, before = trainer.global_step, self._last_step
        self._last_step = step
        if step // self._report_every == before // self._report_every:
            return
        loss = as_number(outputs.get("loss") if isinstance(outputs, Mapping) else outputs)
        if loss is not None:
            self._trial.report(step, loss=loss * trainer.accumulate_grad_batches)  # Lightning has divided it

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._report_logged(trainer)

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        self._report_logged(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._report_logged(trainer)

    def _report_logged(self, trainer: Any) -> None:
        """Reports the metrics that Lightning has computed anew. It also keeps the last values of the others."""
        logged = dict(trainer.callback_metrics)
        fresh = {name: value for name, value in logged.items() if value is not self._reported.get(name)}
        self._reported = logged
        if fresh:
            self._trial.report(trainer.global_step, **fresh)


def _go_on_as_if_unbroken(fit_loop: Any) -> None:
    """Makes a resumed loop draw its batch order again, now that the generators are restored."""
    # Not through the loop's own `restarting`, which stays true under `max_steps` whatever it is given.
    fit_loop._restarting = fit_loop._resuming_from_checkpoint = False
    fit_loop.epoch_loop.restarting = False


def _load_in_full(strategy: Any, own: Path) -> None:
    """Lets the next load unpickle the trial's own save.

    From 2.6, Lightning loads weights only, and so refuses a hyperparameter such as a path.
    """
    plain = strategy.load_checkpoint

    def load(checkpoint_path: Any, **options: Any) -> Any:
        del strategy.load_checkpoint
        if Path(checkpoint_path) == own:
            options["weights_only"] = False
        return plain(checkpoint_path, **options)

    if "weights_only" in inspect.signature(plain).parameters:
        strategy.load_checkpoint = load
