"""Reports, checkpoints and restarts for the `Trainer` of transformers."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from foldrunner.core.options.checks import public
from foldrunner.core.trial.metrics import as_number
from foldrunner.core.trial.trial import Trial, current_trial
from foldrunner.errors import FoldrunnerError
from foldrunner.integrations.trainer_saves import TrainerSaves, check_intervals

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f'{error}: pip install "foldrunner-cv[transformers]"', name=error.name) from None

__all__ = ["TrialCallback"]

# These speak of one process's share of the training, so a restart would change them.
_OF_THE_PROCESS = ("_runtime", "_per_second", "_preparation_time", "total_flos", "train_loss")


class TrialCallback(TrainerCallback):  # type: ignore[misc]
    """Reports all that the trainer logs, saves a checkpoint between epochs, and resumes from it.

    Its checkpoints go to `trial.dir`, whatever `save_strategy` is, and leave the trainer's own alone.

    Args:
        trial: By default, `current_trial()`.
        checkpoint_every: Epochs between two checkpoints, or `None` for reports alone.
        checkpoint_steps: Also save within an epoch, every so many steps.

    Example:
        >>> from foldrunner.integrations.transformers import TrialCallback
        >>> callback = TrialCallback(trial)
        >>> trainer = transformers.Trainer(bert, arguments, train_dataset=texts, callbacks=[callback])
        >>> trainer.train(resume_from_checkpoint=callback.checkpoint)
    """

    @public
    def __init__(
        self, trial: Trial | None = None, *, checkpoint_every: int | None = 1, checkpoint_steps: int | None = None
    ) -> None:
        check_intervals(checkpoint_every=checkpoint_every, checkpoint_steps=checkpoint_steps)
        self._trial = trial or current_trial()
        self._checkpoint_every, self._checkpoint_steps = checkpoint_every, checkpoint_steps
        self._saves = TrainerSaves(self._trial, "trainer.train(resume_from_checkpoint=callback.checkpoint)")
        self._is_saving = bool(checkpoint_every or checkpoint_steps)
        self._has_begun = self._is_new_epoch = False

    @property
    def checkpoint(self) -> str | None:
        """For `train(resume_from_checkpoint=...)`: the trial's latest save, or `None` before there is one."""
        path = self._saves.latest() if self._is_saving else None
        return str(path) if path else None

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any] | None = None, **_: Any) -> None:
        metrics = {}
        for name, value in (logs or {}).items():
            if name != "epoch" and not name.endswith(_OF_THE_PROCESS) and as_number(value) is not None:
                metrics[name] = value
        if metrics:
            self._trial.report(state.global_step, **metrics)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # At an epoch's end, the evaluation and what follows from it would come after a save.
        self._is_new_epoch = True
        if not self._is_saving:
            return
        if not self._has_begun:
            if not self._saves.is_within_an_epoch:
                self._begin(state)
        elif _is_multiple(round(state.epoch), self._checkpoint_every) or self._is_due(state):
            self._saves.save(state.global_step, _write)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Within an epoch, this is where a resumed trainer restores its generators: after it has fetched the batch.
        is_new_epoch, self._is_new_epoch = self._is_new_epoch, False
        if self._is_saving and not self._has_begun:
            self._begin(state)
        elif self._is_due(state) and not is_new_epoch:
            self._saves.save(state.global_step, _write, is_within_an_epoch=True)

    def _begin(self, state: Any) -> None:
        self._has_begun = True
        self._saves.begin(state.global_step)

    def _is_due(self, state: Any) -> bool:
        return _is_multiple(state.global_step, self._checkpoint_steps)


def _is_multiple(count: int, interval: int | None) -> bool:
    return interval is not None and count % interval == 0


def _write(folder: Path) -> Path:
    """Makes the trainer save into `folder`, and returns the path to resume from.

    `control.should_save` would not do: an evaluation can overrule it, and it rotates the user's checkpoints out.
    """
    trainer = _calling_trainer()
    own_arguments, trainer.args = trainer.args, copy.copy(trainer.args)
    trainer.args.output_dir, trainer.args.save_strategy = str(folder), "no"
    trainer.args.save_only_model = trainer.args.push_to_hub = False
    try:
        trainer._save_checkpoint(trainer.model_wrapped, None)
    finally:
        trainer.args = own_arguments
    trainer.accelerator.wait_for_everyone()
    return folder / f"checkpoint-{trainer.state.global_step}"


def _calling_trainer() -> Any:
    """Finds the trainer on the stack, since a callback is given only the trainer's parts."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals.get("__name__") == Trainer.__module__ and isinstance(frame.f_locals.get("self"), Trainer):
            return frame.f_locals["self"]
        frame = frame.f_back
    raise FoldrunnerError("TrialCallback can save only while transformers' Trainer runs the loop.")
