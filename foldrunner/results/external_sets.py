"""Reads what each config's ensemble predicts for a run's external sets.

A prediction counts only while its trained trials, the code that predicted and its inputs are those of the latest call.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from foldrunner.core.store.case_table import read_case_table
from foldrunner.core.store.folder import RunFolder, content_name
from foldrunner.core.store.predictions import RawArray, read_predictions
from foldrunner.core.store.records import Config, SplitInfo, TrialRef, changed_parts
from foldrunner.core.store.sets import Per, SetInfo, read_sets
from foldrunner.core.store.states import TrialState, read_states
from foldrunner.errors import listing
from foldrunner.results.view import RunView

_EXAMPLES = 3


@dataclass(frozen=True)
class Ensemble:
    """What one config predicts for a set.

    Attributes:
        members: The number of its trained trials.
        values: One per case: the mean over the trials, or with `per="config"` the value as it was saved.
        absent: Why it must not be scored. It then has no values.
    """

    config: str
    members: int
    values: list[Any]
    absent: str | None = None


@dataclass(frozen=True)
class Predictor:
    """One trial of a set, with the trained trials that it predicts with."""

    trial: TrialRef
    trained: list[TrialState]

    @property
    def digest(self) -> str:
        """Tells these trainings from any others of the same trials, wherever the run folder is."""
        return digest_of_attempts(self.trained)


def digest_of_attempts(states: Iterable[TrialState]) -> str:
    return content_name(repr([(state.trial.id, state.attempts, state.result.seconds) for state in states]).encode())


def predictors_of(view: RunView, config: Config, per: Per) -> list[Predictor]:
    """Returns the trials that a config of the tables has in each set."""
    states = view.by_config[config.id]
    if per == "config":
        return [Predictor(TrialRef(Config(config.id, view.params(config)), SplitInfo(0, 0, seed=0)), states)]
    return [Predictor(state.trial, [state]) for state in states]


def lacking_folds(view: RunView, config: str) -> str | None:
    """Says which folds keep a config from being an ensemble, if any do."""
    states = {state.trial.split.name: state for state in view.by_config[config]}
    lacking = []
    for name, split in view.splits.items():
        if name not in states or states[name].status != "done":
            lacking.append(f"{split.describe()} ({states[name].status if name in states else 'never run'})")
    return f"its ensemble lacks {listing(lacking, _EXAMPLES, '; ')}" if lacking else None


class ExternalSet:
    """One external set of a run.

    Attributes:
        count: The number of its cases.
        table: Its own columns and groups.
        audit: The leaks that were allowed, and the warnings.
    """

    def __init__(self, view: RunView, info: SetInfo) -> None:
        self.name, self.per = info.name, info.per
        self.folder = info.folder(view.folder)
        self.table = read_case_table(self.folder)
        self._view, self._is_for_all = view, info.is_for_all
        self._manifest = self.folder.manifest()
        self.count = self._manifest.data.count if self._manifest.data else 0
        self.audit = self._manifest.audit

    def ensembles(self, most_array_bytes: float = math.inf) -> Iterator[Ensemble]:
        """Yields each tested config that was not pruned. A case's array of over `most_array_bytes` is `None`."""
        states = {state.trial.id: state for state in read_states(self.folder, self._manifest)}
        for config in self._view.configs:
            predictors = predictors_of(self._view, config, self.per)
            is_tested = any(predictor.trial.id in states for predictor in predictors)
            if config.id in self._view.pruned or not (is_tested or self._is_for_all):
                continue
            members = len(self._view.by_config[config.id])
            try:
                if lacking := lacking_folds(self._view, config.id):
                    raise _Absent(lacking)
                current = [self._current(predictor, states.get(predictor.trial.id)) for predictor in predictors]
                saved = (_saved_by(state, most_array_bytes) for state in current)
                values = next(saved) if self.per == "config" else _mean(saved, members)
            except _Absent as absent:
                yield Ensemble(config.id, members, [], str(absent))
            else:
                yield Ensemble(config.id, members, values)

    def _current(self, predictor: Predictor, state: TrialState | None) -> TrialState:
        """Returns the state of a trial that is done, and whose predictions are up to date."""
        whose = predictor.trial.split.describe() if self.per == "trial" else "it"
        if state is None:
            raise _Absent(f"{whose} has not been tested")
        if state.status != "done":
            cause = (state.result.error or "").partition("\n")[0][:200]
            raise _Absent(f"{whose} has no predictions ({': '.join(filter(None, (state.status, cause)))})")
        if state.result.input_digest != predictor.digest:
            raise _Absent(f"{whose} was trained again after it was tested")
        changed = changed_parts(self.folder.code(state.result.code), self.folder.code(self._manifest.code))
        changed += self._manifest.other_inputs.get(state.result.inputs or "", [])
        if changed:
            raise _Absent(f"{whose} was tested before a change to {listing(changed, _EXAMPLES)}")
        return state


class _Absent(Exception):
    pass


def _saved_by(state: TrialState, most_array_bytes: float) -> list[Any]:
    saved = read_predictions(state.folder, make_array, most_array_bytes)
    if saved is None:
        raise _Absent(f"{state.trial.id} has saved no predictions")
    return saved[1]


def make_array(raw: RawArray) -> Any:
    if np.dtype(raw.dtype).kind not in "biufc":
        raise ValueError(f"{raw.dtype!r} is not a type of number")
    return np.frombuffer(raw.data, raw.dtype).reshape(raw.shape).copy()


def _mean(saved: Iterator[list[Any]], members: int) -> list[Any]:
    """Averages each case over the trials, of which it holds one at a time."""
    totals = list(map(_widened, next(saved)))
    for values in saved:
        for index, (total, value) in enumerate(zip(totals, map(_widened, values), strict=True)):
            shapes = getattr(total, "shape", ()), getattr(value, "shape", ())
            if total is None or value is None:
                totals[index] = None
            elif shapes[0] == shapes[1]:
                totals[index] = total + value
            else:
                raise _Absent(f"its trials predict case {index} in the shapes {shapes[0]} and {shapes[1]}")
    return [None if total is None else total / members for total in totals]


def _widened(value: Any) -> Any:
    """Returns a value in double precision, in which a sum of bytes or half floats does not overflow."""
    if value is None or isinstance(value, (int, float)):
        return None if value is None else float(value)
    try:
        array = np.asarray(value)
    except ValueError:
        raise _Absent("a case's prediction has lists of differing lengths, which have no mean") from None
    return None if array.dtype == object else array.astype(np.result_type(array, float))


def external_sets(view: RunView) -> list[ExternalSet]:
    """Returns the run's sets, in the order in which they were first given."""
    return [ExternalSet(view, info) for info in read_sets(view.folder)]


def set_folders(folder: RunFolder) -> list[RunFolder]:
    return [info.folder(folder) for info in read_sets(folder)]
