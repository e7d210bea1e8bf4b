"""What a task is given."""

from __future__ import annotations

import functools
import math
import os
import time
from pathlib import Path
from typing import Any

from foldrunner.errors import FoldrunnerError
from foldrunner.store.attempts import AttemptFolder
from foldrunner.store.files import is_disk_full
from foldrunner.store.folder import RunFolder
from foldrunner.store.records import ATTEMPT_VARIABLE, Report
from foldrunner.worker import payload
from foldrunner.worker.cases import take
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
        self.id: str = spec.trial.id
        self.fold: int = spec.split.fold
        self.repeat: int = spec.split.repeat
        self.attempt: int = spec.number
        self.params: dict[str, Any] = spec.config.params
        self.seed: int = spec.split.seed
        self.device: str = "cuda:0" if spec.cards else "cpu"
        self.dir: Path = folder.trial.work

    def __repr__(self) -> str:
        return f"<Trial {self._spec.trial.describe()}>"

    @functools.cached_property
    def _indices(self) -> dict[str, Any]:
        return self._run.indices(self._spec.split) if self._spec.data_payload else {"train": None, "val": None}

    @functools.cached_property
    def _data(self) -> Any:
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
        return None if self._data is None else take(self._data, self.train_indices)

    @functools.cached_property
    def val(self) -> Any:
        """The validation cases, in the kind of container given; `None` in a run without data."""
        return None if self._data is None else take(self._data, self.val_indices)

    def report(self, step: float, **metrics: Any) -> None:
        """Record progress. If the task returns `None`, the last value of each metric is its result."""
        position = as_number(step)
        if position is None or not math.isfinite(position):
            raise MetricError(f"report() takes the step first, as in report(epoch, loss=0.3), not {step!r}.")
        report = Report(int(position) if position.is_integer() else position, as_metrics(metrics), time.time())
        self._reported.update(report.metrics)
        try:
            self._folder.append_report(report)
        except OSError as error:
            if not is_disk_full(error):  # a lost point on a curve is not worth the training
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
