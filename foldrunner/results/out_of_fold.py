"""Out-of-fold predictions, gathered from the done trials, and how well they cover the cases.

A score over predictions that miss or repeat cases would mislead, so each gap is named.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foldrunner.core.store.case_table import read_case_table
from foldrunner.core.store.predictions import RawArray, read_predictions
from foldrunner.core.store.states import TrialState
from foldrunner.errors import FoldrunnerError, listing
from foldrunner.results.view import RunView

_EXAMPLES = 3
NONE_SAVED = "No done trial has saved predictions. Call trial.save_predictions(values) in the task."


@dataclass(frozen=True)
class Repeat:
    """What one config has predicted in one repeat, in the order of the data."""

    number: int
    indices: NDArray[np.int64]
    folds: NDArray[np.int64]
    values: list[Any]
    absent: list[str]  # the folds without predictions, each with the reason


def _make_array(raw: RawArray) -> Any:
    dtype = np.dtype(raw.dtype)
    if dtype.kind not in "biufc":
        raise ValueError(f"{raw.dtype!r} is not a type of number")
    return np.frombuffer(raw.data, dtype).reshape(raw.shape).copy()


def read_repeats(states: Sequence[TrialState], most_array_bytes: float = math.inf) -> Iterator[Repeat]:
    """`states` are one config's."""
    by_repeat: dict[int, list[TrialState]] = defaultdict(list)
    for state in states:
        by_repeat[state.trial.split.repeat].append(state)
    for number in sorted(by_repeat):
        indices: list[int] = []
        folds, values, absent = [], [], []
        for state in by_repeat[number]:
            fold, done = state.trial.split.fold, state.status == "done"
            saved = read_predictions(state.folder, _make_array, most_array_bytes) if done else None
            if saved is None:
                absent.append(f"fold {fold}: {'saved none' if done else state.status}")
                continue
            indices += saved[0]
            values += saved[1]
            folds += [fold] * len(saved[0])
        order = np.argsort(indices, kind="stable")
        in_order = [values[position] for position in order.tolist()]
        yield Repeat(number, np.array(indices, np.int64)[order], np.array(folds, np.int64)[order], in_order, absent)


def predictions_table(view: RunView) -> tuple[dict[str, Any], list[str]]:
    """By column, with a sentence for each config and repeat that does not predict every case exactly once."""
    columns: dict[str, Any] = {"config": [], "repeat": [], "fold": [], "index": [], "prediction": []}
    gaps = []
    count = view.manifest.data.count if view.manifest.data else 0
    for config, states in view.by_config.items():
        for repeat in read_repeats(states):
            columns["config"] += [config] * len(repeat.values)
            columns["repeat"] += [repeat.number] * len(repeat.values)
            columns["fold"] += repeat.folds.tolist()
            columns["index"] += repeat.indices.tolist()
            columns["prediction"] += repeat.values
            if config not in view.pruned:
                gaps += [f"{view.names[config]}, repeat {repeat.number}: {gap}" for gap in _gaps(repeat, count)]
    if not columns["index"]:
        raise FoldrunnerError(NONE_SAVED)
    if view.pruned:
        columns["pruned"] = [config in view.pruned for config in columns["config"]]
    mappings = [value if isinstance(value, dict) else {} for value in columns["prediction"]]
    for key in dict.fromkeys(key for mapping in mappings for key in mapping):
        columns[f"prediction.{key}"] = [mapping.get(key) for mapping in mappings]
    for name, values in read_case_table(view.folder).columns.items():
        columns[f"case.{name}"] = [values[index] for index in columns["index"]]
    return columns, gaps


def _gaps(repeat: Repeat, count: int) -> Iterator[str]:
    times = np.bincount(repeat.indices, minlength=count)
    missing, repeated = np.flatnonzero(times == 0).tolist(), np.flatnonzero(times > 1).tolist()
    if missing:
        cause = listing(repeat.absent, _EXAMPLES) or "no split validates them"
        yield f"{len(missing):,} of {count:,} cases have none ({cause}): {listing(missing, _EXAMPLES)}"
    if repeated:
        yield f"{len(repeated):,} of {count:,} cases have several, as splits overlap: {listing(repeated, _EXAMPLES)}"
