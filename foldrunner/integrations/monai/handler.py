"""Reporting, checkpoints and resume for a MONAI or Ignite engine."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sized
from typing import Any

from ignite.engine import Engine, Events

from foldrunner.core.options.checks import is_instance, public
from foldrunner.core.trial.metrics import as_metrics, as_number
from foldrunner.core.trial.trial import Restart, Trial, current_trial
from foldrunner.errors import ArgumentError
from foldrunner.integrations.monai.engine_state import EngineState

_CHECKPOINTED: weakref.WeakSet[Trial] = weakref.WeakSet()


class TrialHandler:
    """Reports an engine's loss and metrics, saves a checkpoint after each epoch, and resumes from it.

    It saves the network, optimizer and gradient scaler of a MONAI trainer, whatever its other handlers keep (such as
    a scheduler or an evaluator), and the random states of the loaders and their transforms.

    Args:
        trial: By default, `current_trial()`.
        save: More objects with `state_dict` and `load_state_dict`, by name. A plain Ignite engine does not know
            its model and optimizer, so give them here.
        evaluator: An engine whose metrics are reported too. That of a `ValidationHandler` is found by itself.
        report_every: Iterations between two reports of the loss. The step is always the iteration.
        checkpoint_every: Epochs between two checkpoints, or `None` for reports alone.
        loss: Takes the engine's output and gives the loss, if it is not the output itself or under `"loss"`.

    Example:
        >>> handlers = [TrialHandler(trial)]
        >>> SupervisedTrainer(trial.device, 10, loader, model, adam, loss_function, train_handlers=handlers).run()
    """

    @public
    def __init__(
        self,
        trial: Trial | None = None,
        *,
        save: Mapping[str, Any] | None = None,
        evaluator: Engine | None = None,
        report_every: int = 1,
        checkpoint_every: int | None = 1,
        loss: Callable[[Any], Any] | None = None,
    ) -> None:
        if report_every < 1 or (checkpoint_every is not None and checkpoint_every < 1):
            raise ArgumentError("report_every and checkpoint_every must be 1 or more.")
        self._trial = trial or current_trial()
        self._save = dict(save or {})
        self._evaluator = evaluator
        self._report_every = report_every
        self._checkpoint_every = checkpoint_every
        self._loss = loss or _usual_loss
        self._last_loss: dict[str, float] = {}
        self._has_started = self._is_resuming = False

    def attach(self, engine: Engine) -> None:
        """Add the handler to an engine. MONAI calls this for each of its `train_handlers`.

        Example:
            >>> TrialHandler(trial, save={"model": model, "adam": adam}).attach(ignite_engine)
        """
        engine.add_event_handler(Events.STARTED, self._begin)
        started = engine._event_handlers[Events.STARTED]
        started.insert(0, started.pop())

    def _begin(self, engine: Engine) -> None:
        """Restores the engine ahead of every other handler, so that none validates or saves an untrained network."""
        if self._has_started:  # a second run() goes on from where the first one ended
            return
        self._has_started = True
        self._state = EngineState(engine, self._save, self._evaluator)
        # These go last: a checkpoint must hold what other handlers did, and override weights that they load.
        engine.add_event_handler(Events.ITERATION_COMPLETED(every=self._report_every), self._report_loss)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._end_epoch)
        if self._checkpoint_every is None:
            return
        self._claim_checkpoint()
        self._is_resuming = True
        engine.add_event_handler(Events.STARTED, self._resume)
        if saved := self._trial.load_checkpoint():
            self._state.restore_what_fits(saved["engine"])
            _skip_first_validation(engine)

    def _claim_checkpoint(self) -> None:
        if not self._state.has_weights:
            raise ArgumentError(
                "TrialHandler found no model to save. Pass save={'model': model, 'optimizer': optimizer}, "
                "or checkpoint_every=None for reports alone."
            )
        if self._trial in _CHECKPOINTED:
            raise ArgumentError(
                "A trial has one checkpoint, and another TrialHandler already uses it. Pass checkpoint_every=None "
                "to all of them, or give each engine a trial of its own."
            )
        _CHECKPOINTED.add(self._trial)

    def _resume(self, engine: Engine) -> None:
        if not self._is_resuming:
            return
        self._is_resuming = False
        if saved := self._trial.load_checkpoint():
            self._state.restore(saved["engine"])
            self._last_loss = saved["loss"]
            if saved["stopped"] or engine.state.epoch == engine.state.max_epochs:
                self._report_metrics(engine)  # no epoch follows, and they may be the trial's result
            if saved["stopped"]:
                engine.terminate()

    def _report_loss(self, engine: Engine) -> None:
        loss = as_number(self._loss(engine.state.output))
        self._last_loss = {} if loss is None else {"loss": loss}
        self._trial.report(engine.state.iteration, **self._last_loss)

    def _report_metrics(self, engine: Engine) -> None:
        metrics = dict(self._last_loss)
        taken: set[str] = set()
        for one in self._state.reported_engines:
            numbers = as_metrics(one.state.metrics).numbers
            for name, number in numbers.items():
                is_taken = name in taken or name == "step" or (one is not engine and name in metrics)
                metrics[f"val_{name}" if is_taken else name] = number
            taken.update(numbers)
        self._trial.report(engine.state.iteration, **metrics)

    def _end_epoch(self, engine: Engine) -> None:
        self._report_metrics(engine)
        if self._checkpoint_every is None or engine.state.epoch % self._checkpoint_every:
            return
        _finish_the_pass(engine)
        state = {"engine": self._state.capture(), "loss": self._last_loss, "stopped": bool(engine.should_terminate)}
        try:
            self._trial.save_checkpoint(state)
        except Restart:
            # Ignite would log it as an error and hand it to these, which may swallow it or save a "final" model.
            engine._event_handlers.pop(Events.EXCEPTION_RAISED, None)
            engine.logger.disabled = True
            raise


def _skip_first_validation(engine: Engine) -> None:
    """Removes the validation of `ValidationHandler(exec_at_start=True)`, which an earlier attempt has done."""
    started = engine._event_handlers[Events.STARTED]
    started[:] = [entry for entry in started if not is_instance(entry[0], "monai.handlers", "ValidationHandler")]


def _finish_the_pass(engine: Engine) -> None:
    """Exhausts the loader's iterator before a save.

    A sampler draws random numbers as it ends, and Ignite would end it only in the next epoch.
    """
    loader: Any = engine.state.dataloader
    batches = engine._dataloader_iter
    has_exact_length = isinstance(loader, Sized) and isinstance(getattr(loader, "sampler", None), Sized)
    if batches is not None and has_exact_length and getattr(batches, "_num_yielded", None) == len(loader):
        next(batches, None)


def _usual_loss(output: Any) -> Any:
    """Finds the loss in an engine's output. MONAI gives a dict, or one per case, all with the same loss."""
    if isinstance(output, list) and output and isinstance(output[0], Mapping):
        output = output[0]
    return output.get("loss") if isinstance(output, Mapping) else output
