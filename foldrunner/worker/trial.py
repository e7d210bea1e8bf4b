"""What a task is given."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from foldrunner.errors import FoldrunnerError
from foldrunner.store.attempts import AttemptFolder
from foldrunner.store.files import is_disk_full
from foldrunner.store.folder import RunFolder
from foldrunner.store.records import ATTEMPT_VARIABLE, PREPARE, Report
from foldrunner.store.timeline import Finding
from foldrunner.system.memory import own_bytes
from foldrunner.worker import payload, predictions
from foldrunner.worker.allocator import allocator_figures
from foldrunner.worker.cases import take
from foldrunner.worker.checkpoints import Checkpoints
from foldrunner.worker.holders import Inspector
from foldrunner.worker.metrics import MetricError, as_metrics, as_number


class Trial:
    """One config on one split.

    Attributes:
        id: Made from the parameters and the split, so the same in every run.
        fold, repeat: Counted from 0.
        attempt: Counted from 1.
        params: This config's parameters.
        seed: The same for all configs on a split. `random`, NumPy, torch and MONAI start seeded with it.
        device: `"cuda:0"` or `"cpu"`.
        dir: A folder for this trial's own files.

    Example:
        >>> def train(trial):
        ...     model = build(trial.params["lr"]).to(trial.device)
        ...     for epoch in range(100):
        ...         trial.report(epoch, loss=fit_one_epoch(model, trial.train))
        ...     return {"dice": evaluate(model, trial.val)}
    """

    def __init__(self, folder: AttemptFolder) -> None:
        self._folder = folder
        self._run = RunFolder(folder.run_path)
        self._spec = spec = folder.spec()
        self._reported: dict[str, float] = {}
        self._step: float | None = None
        self._inspector = Inspector()
        self._findings: list[Finding] = []
        self._peaks: dict[str, int] = {}
        self._checkpoints = Checkpoints(folder, spec)
        self.id: str = spec.trial.id
        self.fold: int = spec.split.fold
        self.repeat: int = spec.split.repeat
        self.attempt: int = spec.number
        self.params: dict[str, Any] = spec.config.params | spec.overrides
        self.seed: int = spec.split.seed
        self.device: str = "cuda:0" if spec.cards else "cpu"
        self.dir: Path = folder.trial.work

    def __repr__(self) -> str:
        return f"<Trial {self._spec.trial.describe()}>"

    @functools.cached_property
    def _indices(self) -> dict[str, Any]:
        return self._run.indices(self._spec.split) if self._spec.data_payload else {"train": None, "val": None}

    @functools.cached_property
    def data(self) -> Any:
        """All cases. Its arrays are mapped, whereas `train` and `val` of one large array are copies."""
        name = self._spec.data_payload
        return payload.load_data(self._run.payload_file(name)) if name else None

    @property
    def train_indices(self) -> Any:
        """Positions of the training cases in the data, as a list; `None` in a run without data."""
        return self._indices["train"]

    @property
    def val_indices(self) -> Any:
        """Positions of the validation cases in the data, as a list; `None` in a run without data."""
        return self._indices["val"]

    @functools.cached_property
    def train(self) -> Any:
        """The training cases, in the kind of container given; `None` in a run without data."""
        return None if self.data is None else take(self.data, self.train_indices)

    @functools.cached_property
    def val(self) -> Any:
        """The validation cases, in the kind of container given; `None` in a run without data."""
        return None if self.data is None else take(self.data, self.val_indices)

    @functools.cached_property
    def shared(self) -> Any:
        """What `prepare` returned, or `None`. All trials map one copy; what a trial writes stays its own."""
        return payload.load_data(self._run.trial(PREPARE.id).shared_file) if self._spec.has_shared else None

    def report(self, step: float, **metrics: Any) -> None:
        """Record progress. If the task returns `None`, the last value of each metric is its result.

        Example:
            >>> trial.report(epoch, loss=loss)
        """
        position = as_number(step)
        if position is None or not math.isfinite(position):
            raise MetricError(f"report() takes the step first, as in report(epoch, loss=0.3), not {step!r}.")
        self._step = int(position) if position.is_integer() else position
        report = Report(self._step, as_metrics(metrics), time.time(), os.getpid(), self._read_memory())
        self._reported.update(report.metrics)
        with _despite_full_disk():
            self._folder.append_report(report)
        self._note_findings(self._inspector.observe(report.step, report.memory))

    def save_checkpoint(self, state: Any) -> None:
        """Save `state` and the global random generators, atomically.

        If memory is heading for its limit and the task has called `load_checkpoint()`, this does not return:
        the task starts again in a fresh process, where `load_checkpoint()` gives `state`.

        Example:
            >>> trial.save_checkpoint({"epoch": epoch + 1, "model": model.state_dict(), "adam": adam.state_dict()})
        """
        self._read_memory()
        outside = self._folder.peaks()
        peaks = {name: max(outside.get(name, 0), self._peaks.get(name, 0)) for name in {*outside, *self._peaks}}
        self._checkpoints.save(state, self._step, peaks)

    def load_checkpoint(self) -> Any:
        """The state last saved, or `None`. Restores the random generators, so call it right before the loop.

        Example:
            >>> if state := trial.load_checkpoint():
            ...     model.load_state_dict(state["model"])
        """
        return self._checkpoints.load()

    def save_predictions(self, values: Any) -> None:
        """Keep one value per validation case, in order, for `Run.predictions()`.

        Example:
            >>> trial.save_predictions(classifier.predict(X[trial.val_indices]))
        """
        predictions.save_predictions(self._folder.trial, values, self.val_indices)

    def _read_memory(self) -> dict[str, int]:
        figures = allocator_figures()
        if (ram := own_bytes()) is not None:
            figures["ram"] = ram
        for name, value in figures.items():
            self._peaks[name] = max(value, self._peaks.get(name, 0))
        return figures

    def _note_findings(self, findings: list[Finding]) -> None:
        if findings and os.environ.get("RANK", "0") == "0":
            self._findings += findings
            with _despite_full_disk():
                self._folder.write_findings(self._findings)


@contextlib.contextmanager
def _despite_full_disk() -> Iterator[None]:
    """A lost point on a curve is not worth the training."""
    try:
        yield
    except OSError as error:
        if not is_disk_full(error):
            raise


@functools.cache
def current_trial() -> Trial:
    """The trial that this process belongs to, from anywhere in a task or a command.

    Example:
        >>> current_trial().report(epoch, loss=loss)
    """
    path = os.environ.get(ATTEMPT_VARIABLE)
    if not path:
        raise FoldrunnerError("current_trial() works only inside a trial, and this process was not started as one.")
    return Trial(AttemptFolder(Path(path)))
