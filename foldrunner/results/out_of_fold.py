"""Reads what there is for each case: its out-of-fold predictions, the numbers in them, and its columns in the data.

A score over predictions that miss or repeat cases would mislead, so each gap is named.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foldrunner.core.options.alignment import align, align_with_rows, has_index, only_counts, plain_labels
from foldrunner.core.options.checks import spell
from foldrunner.core.options.matching import matching_column, natural_order
from foldrunner.core.store.case_table import CaseTable, read_case_table
from foldrunner.core.store.predictions import read_predictions
from foldrunner.core.store.states import TrialState
from foldrunner.errors import ArgumentError, FoldrunnerError, listing, suggest
from foldrunner.results.external_sets import external_sets, make_array
from foldrunner.results.view import RunView

_EXAMPLES = 3
BARE = "prediction"  # the key of a number that was saved without one, as its column in predictions() is called
MOST_ARRAY_BYTES = 1024  # a larger array is a mask or a map, and holds no scores


class NoneSaved(FoldrunnerError):
    def __init__(
        self, message: str = "No done trial has saved predictions. Call trial.save_predictions(values)."
    ) -> None:
        super().__init__(message)


@dataclass(frozen=True)
class Repeat:
    """What one config has predicted in one repeat, in the order of the data."""

    number: int
    indices: NDArray[np.int64]
    folds: NDArray[np.int64]
    values: list[Any]
    absent: list[str]  # the folds without predictions, each with the reason


def read_repeats(states: Sequence[TrialState], most_array_bytes: float = math.inf) -> Iterator[Repeat]:
    """Reads the predictions of one config's trials, a repeat at a time."""
    by_repeat: dict[int, list[TrialState]] = defaultdict(list)
    for state in states:
        by_repeat[state.trial.split.repeat].append(state)
    for number in sorted(by_repeat):
        indices: list[int] = []
        folds, values, absent = [], [], []
        for state in by_repeat[number]:
            fold, done = state.trial.split.fold, state.status == "done"
            saved = read_predictions(state.folder, make_array, most_array_bytes) if done else None
            if saved is None:
                absent.append(f"fold {fold}: {'saved none' if done else state.status}")
                continue
            indices += saved[0]
            values += saved[1]
            folds += [fold] * len(saved[0])
        order = np.argsort(indices, kind="stable")
        values = [values[position] for position in order.tolist()]
        yield Repeat(number, np.array(indices, np.int64)[order], np.array(folds, np.int64)[order], values, absent)


def predictions_table(view: RunView) -> tuple[dict[str, Any], list[str]]:
    """Returns all predictions by column, and a sentence for each gap in their coverage of the cases."""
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
    sets = external_sets(view)
    tables = {None: read_case_table(view.folder)} | {one.name: one.table for one in sets}
    tests: list[str | None] = [None] * len(columns["index"])
    if not tests:
        gaps = []
    for one in sets:
        for ensemble in one.ensembles():
            if ensemble.absent:
                gaps.append(f"{view.names[ensemble.config]}, set {one.name}: {ensemble.absent}")
            for name, shared in {"config": ensemble.config, "repeat": None, "fold": None}.items():
                columns[name] += [shared] * len(ensemble.values)
            columns["index"] += range(len(ensemble.values))
            columns["prediction"] += ensemble.values
            tests += [one.name] * len(ensemble.values)
    if not tests:
        raise NoneSaved
    if sets:
        columns["test"] = tests
    if view.pruned:
        columns["pruned"] = [config in view.pruned for config in columns["config"]]
    mappings = [value if isinstance(value, dict) else {} for value in columns["prediction"]]
    for key in dict.fromkeys(key for mapping in mappings for key in mapping):
        columns[f"prediction.{key}"] = [mapping.get(key) for mapping in mappings]
    for name in dict.fromkeys(name for table in tables.values() for name in table.columns):
        values = {test: table.columns.get(name) for test, table in tables.items()}
        cases = zip(map(values.get, tests), columns["index"], strict=True)
        columns[f"case.{name}"] = [column[index] if column else None for column, index in cases]
    return columns, gaps


def _gaps(repeat: Repeat, count: int) -> Iterator[str]:
    """Names the cases that a repeat predicts never, or several times."""
    times = np.bincount(repeat.indices, minlength=count)
    missing, repeated = np.flatnonzero(times == 0).tolist(), np.flatnonzero(times > 1).tolist()
    if missing and repeat.absent:  # else no split validates them, as with a single validation set
        cause = listing(repeat.absent, _EXAMPLES)
        yield f"{len(missing):,} of {count:,} cases have none ({cause}): {listing(missing, _EXAMPLES)}"
    if repeated:
        yield f"{len(repeated):,} of {count:,} cases have several, as splits overlap: {listing(repeated, _EXAMPLES)}"


def named_numbers(value: Any, name: str | None = None) -> Iterator[tuple[str, float]]:
    """Yields the numbers in one case's value, named as metrics are: `dice`, or `dice.0` and `dice.1` for a list."""
    if isinstance(value, np.ndarray):
        value = value.ravel().tolist() if value.dtype.kind != "c" else None
    if isinstance(value, dict):
        for key, item in value.items():
            yield from named_numbers(item, str(key) if name is None else f"{name}.{key}")
    elif isinstance(value, list) and len(value) == 1:
        yield from named_numbers(value[0], name)
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from named_numbers(item, f"{name or BARE}.{position}")
    elif isinstance(value, float) or (isinstance(value, int) and abs(value) <= sys.float_info.max):
        yield name or BARE, value


def numbers_under(key: str, values: Sequence[Any]) -> NDArray[np.float64] | None:
    """Returns each case's number under `key`, with NaN for a case without one, or `None` if no case has one."""
    with contextlib.suppress(LookupError, TypeError, ValueError):  # the usual layout, without a walk through each
        numbers = np.array([value[key] for value in values])
        if numbers.ndim == 1 and numbers.dtype.kind in "biuf":
            return numbers.astype(float)
    found = [dict(named_numbers(value)).get(key) for value in values]
    if all(number is None for number in found):
        return None
    return np.array([math.nan if number is None else number for number in found], float)


def as_array(values: Sequence[Any]) -> NDArray[Any]:
    """Stacks values for a metric. Mappings become a structured array, so that `y_pred["risk"]` is a column."""
    if not all(isinstance(value, dict) for value in values):
        return _stacked(values)
    keys = dict.fromkeys(key for value in values for key in value)
    columns = {str(key): _stacked([value.get(key) for value in values]) for key in keys}
    if "" in columns:
        raise ArgumentError("A prediction has an empty key, which cannot name a column. Give it a name.")
    array = np.empty(len(values), [(key, column.dtype, column.shape[1:]) for key, column in columns.items()])
    for key, column in columns.items():
        array[key] = column
    return array


def _stacked(values: Sequence[Any]) -> NDArray[Any]:
    try:
        return np.array(values)
    except ValueError:  # their shapes differ
        array = np.empty(len(values), object)
        for position, value in enumerate(values):
            array[position] = value
        return array


def per_case(given: Any, argument: str, table: CaseTable, count: int) -> list[Any]:
    """Returns a value per case, from the column that `given` names or from a sequence. A missing value is `None`."""
    if isinstance(given, str):
        return table.columns[_column_named(given, argument, table)]
    if not isinstance(given, Iterable) or isinstance(given, (Mapping, Set, bytes)) or getattr(given, "ndim", 1) == 0:
        raise ArgumentError(
            f"{argument} must be the name of a column, or a sequence with a value per case, not a "
            f"{type(given).__name__}."
        )
    if has_index(given):
        given = _in_the_datas_order(given, argument, table)
    values = given.to_numpy() if hasattr(given, "to_numpy") else given
    values = [plain_value(value) for value in values]
    if len(values) != count:
        raise ArgumentError(f"{argument} has {len(values):,} values, but the run's data has {count:,} cases.")
    return values


def _in_the_datas_order(values: Any, argument: str, table: CaseTable) -> Any:
    import pandas as pd

    name = values.name if values.ndim == 1 else None
    if table.index is None:
        aligned = align_with_rows(values, table.columns.get(str(name)), is_file=table.is_file)
    else:
        index, values = pd.Index(table.index), values.set_axis(plain_labels(values.index))
        aligned = align(values, index, may_be_new=name is None)
        if only_counts(index) and aligned is not values:  # the data's index may have been reset
            aligned = None
    if aligned is None:
        raise ArgumentError(
            f"The index of {argument} differs from that of the data, so it cannot be told which value belongs to which "
            "case. Pass the name of a column, or the values' .to_numpy() if their order is the data's."
        )
    return aligned


def plain_value(value: Any) -> Any:
    """Turns a value of NumPy or pandas into one of Python, with `None` for a missing one."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    is_missing = (isinstance(value, float) and value != value) or type(value).__name__ in ("NAType", "NaTType")
    return None if is_missing else value


def _column_named(name: str, argument: str, table: CaseTable) -> str:
    column: str | None = matching_column(name, table.columns)
    if column is not None:
        return column
    given, instead = spell(argument, name), "From Python, pass a sequence with a value per case."
    if table.why_absent:
        raise ArgumentError(f"{given} names a column. {table.why_absent} {instead}")
    if name in table.left_out:
        raise ArgumentError(f"{given} is a column that runs do not store: too large, or not of plain values. {instead}")
    if not table.columns:
        raise ArgumentError(f"{given} names a column, but the cases have none. {instead}")
    raise ArgumentError(f"{given} is not a column of the data. {suggest(name, table.columns)}")


def named_columns(view: RunView, table: CaseTable) -> dict[str, str]:
    """Returns the columns that the call gave as `groups`, `stratify` or `cv`. Others may name a patient."""
    named = view.manifest.audit.get("columns", {})
    return {argument: column for argument, column in named.items() if column in table.columns}


def case_name(view: RunView, table: CaseTable, index: int) -> str:
    """Names a case by its position in the data, and by its group if the call named that column."""
    column = named_columns(view, table).get("groups")
    return f"case {index}" if column is None else f"case {index} ({column} {table.columns[column][index]})"


def in_order(values: Iterable[Any]) -> list[Any]:
    """Sorts the distinct values: numbers, then texts with `site2` before `site10`, then the missing value."""

    def key(value: Any) -> tuple[int, Any]:
        if isinstance(value, (int, float)):
            return 0, value
        rank = 2 if value is None else 1
        return rank, natural_order(value)

    return sorted(set(values), key=key)
