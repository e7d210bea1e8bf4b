"""The folds that data brings along: in a column, or as separate lists.

People compare scores on such folds with published ones, so a fault in them is refused rather than mended.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foldrunner.core.options.matching import natural_order
from foldrunner.core.options.spelling import spell
from foldrunner.data.cases import Cases
from foldrunner.data.foldnames import as_fold, likely_fold_column, possible_fold_columns
from foldrunner.data.names import is_fold_name, marked_side, quoted, words
from foldrunner.errors import DataError, listing

_TRAINING_ONLY = -1  # as in scikit-learn's PredefinedSplit
_IN_NO_SPLIT = -2


@dataclass(frozen=True)
class Given:
    """Splits that exist already. `source` says where, for messages."""

    source: str
    pairs: Iterable[Any]
    is_holdout: bool = False
    listed: int = 0  # cases on all sides together, where that is known before the pairs are made
    column: Any = None
    warnings: Sequence[str] = ()


def own_folds(cases: Cases) -> Given | None:
    """Refuses a column that may hold folds under another name, rather than drawing new ones beside it."""
    if cases.datalist and cases.datalist.splits:
        splits = cases.datalist.splits
        return Given(f"the lists in {cases.datalist.path.name}", splits, is_holdout=len(splits) == 1)
    named = [name for name in cases.columns if is_fold_name(name)]
    if len(named) > 1:
        raise DataError(
            f"The data has the fold columns {listing(map(quoted, named))}. Name one of them as {spell('cv')}."
        )
    if named:
        return from_column(cases, named[0])
    likely = likely_fold_column(cases)
    if likely is not None:
        raise DataError(
            f"The data has no column 'fold', but {quoted(likely)} looks like one. "
            f"Did you mean {spell('cv', likely, quoted)}? To draw new folds, pass their number as {spell('cv')}."
        )
    return None


def overridden_folds(cases: Cases, sides: Sequence[tuple[Any, Any]], source: str, is_drawn: bool) -> str | None:
    """A warning, if the data has or seems to have folds of its own, and they are not these."""
    instead = f"but these splits come from {source}"
    leave_out = f"To use its own, leave {spell('cv')} out."
    if cases.datalist and cases.datalist.splits:
        if _are_same(cases.datalist.splits, sides):
            return None
        return f"The data has its own folds in the lists in {cases.datalist.path.name}, {instead}. {leave_out}"
    if cases.datalist and cases.datalist.splits_file and is_drawn:
        return f"nnU-Net has splits of this data in {cases.datalist.splits_file}, {instead}. {leave_out}"

    named = [name for name in cases.columns if is_fold_name(name)]
    columns = named + (possible_fold_columns(cases) if is_drawn else [])
    usable, faults = [], []
    for name in columns:
        if len(set(map(str, cases.column(name)))) == 1:  # a placeholder, such as -1 for all
            continue
        try:
            if _are_same(from_column(cases, str(name)).pairs, sides):
                return None
            usable.append(name)
        except DataError as error:
            faults.append(
                f"The column {quoted(name)} seems to hold folds, {instead}. It cannot be used as it is: {error}"
            )
    if not usable:
        return faults[0] if faults else None
    if named == usable[:1]:
        return f"The data has its own folds in the column {quoted(usable[0])}, {instead}. {leave_out}"
    return (
        f"The data seems to have its own folds in {listing(map(quoted, usable))}, {instead}. "
        f"To use its own, pass {spell('cv', usable[0], quoted)}."
    )


def _are_same(pairs: Iterable[Any], sides: Sequence[tuple[Any, Any]]) -> bool:
    validated = {np.sort(np.asarray(val, np.int64)).tobytes() for _, val in pairs}
    return validated == {np.sort(val).tobytes() for _, val in sides}


def from_column(cases: Cases, name: str) -> Given:
    source, column = f"the column {quoted(name)}", cases.find_column(name)
    # As in Auto3DSeg, a case without the key is always in training. An empty value is refused.
    absent = _TRAINING_ONLY if is_fold_name(name) else None
    values = [as_fold(value) for value in cases.values(name, "cv", absent)]
    if len(set(map(str, values))) < 2:
        raise DataError(
            f"Every case has {quoted(values[0])} in {source}, so there is nothing to train on. Give it two or more "
            f"folds, or -1 for cases that are always in training, or pass a number as {spell('cv')} to draw new ones."
        )
    sides = [marked_side(value) for value in values]
    if "train" in sides and None not in sides and len(set(sides)) > 1:
        return Given(source, [_holdout(sides)], is_holdout=True, column=column)

    used = dict(enumerate(values))
    not_tests = {index: value for index, value in used.items() if sides[index] != "test"}
    kinds = set(map(type, not_tests.values()))
    # Beside two or more folds, test cases are no further fold.
    if len(set(map(str, not_tests.values()))) > 1 and len(kinds) == 1:
        used = not_tests
    if is_fold_name(name):
        _refuse_strays(cases, source, used)
    if all(type(value) is int for value in used.values()):
        folds = sorted(set(used.values()) - {_TRAINING_ONLY})
        if is_fold_name(name):
            _refuse_gaps(cases, source, values, folds)
    else:
        used = {index: str(value) for index, value in used.items()}
        _refuse_two_spellings(cases, source, used)
        folds = sorted(set(used.values()), key=natural_order)
        if is_fold_name(name) and str(_TRAINING_ONLY) in folds:
            folds.remove(str(_TRAINING_ONLY))

    number_of = {fold: number for number, fold in enumerate(folds)}
    codes = np.full(cases.count, _IN_NO_SPLIT)
    codes[list(used)] = [number_of.get(value, _TRAINING_ONLY) for value in used.values()]
    pairs = (
        (np.flatnonzero((codes != number) & (codes != _IN_NO_SPLIT)), np.flatnonzero(codes == number))
        for number in range(len(folds))
    )
    doubts = _sides_as_folds(source, folds)
    return Given(
        source, pairs, is_holdout=len(folds) == 1, listed=len(folds) * len(used), column=column, warnings=doubts
    )


def _holdout(sides: list[str | None]) -> list[list[int]]:
    """Test cases stay out of it, unless there are no others to validate on."""
    held_out = "val" if "val" in sides else "test"
    return [[index for index, side in enumerate(sides) if side == wanted] for wanted in ("train", held_out)]


def _sides_as_folds(source: str, folds: list[Any]) -> list[str]:
    """Names such as `external_test` beside `fold0`. Folds that are all called so, `val1` to `val5`, are folds."""
    sides = [fold for fold in folds if any(map(marked_side, words(fold)))]
    if not sides or len({tuple(words(fold)) for fold in folds}) == 1:
        return []
    return [
        f"In {source}, {listing(map(quoted, sides))} may name a side, but each is taken as a fold: validated once, and "
        "in training otherwise. Mark cases that are in no split as 'test', and number the folds."
    ]


def _refuse_strays(cases: Cases, source: str, values: dict[int, Any]) -> None:
    mostly_numbers = sum(type(value) is int for value in values.values()) * 2 >= len(values)
    for index, value in values.items():
        is_number = type(value) is int and value >= _TRAINING_ONLY
        is_name = isinstance(value, str) and not mostly_numbers
        if not (is_number or is_name):
            raise DataError(
                f"{cases.place(index)} has {quoted(value)} in {source}. "
                "Folds are all whole numbers from 0 or 1, or all names."
            )


def _refuse_gaps(cases: Cases, source: str, values: list[Any], folds: list[int]) -> None:
    for expected, fold in enumerate(folds, start=min(folds[0], 1)):  # people count from 0 or from 1
        if fold != expected:
            raise DataError(
                f"{cases.place(values.index(fold))} has fold {fold} in {source}, but fold {expected} is empty. "
                "Add its cases, or number the folds without a gap."
            )


def _refuse_two_spellings(cases: Cases, source: str, names: dict[int, str]) -> None:
    spellings: dict[str, str] = {}
    for index, name in names.items():
        first = spellings.setdefault("".join(name.casefold().split()), name)
        if first != name:
            raise DataError(
                f"{cases.place(index)} has {quoted(name)} in {source}, and an earlier case has "
                f"{quoted(first)}. Spell each fold one way."
            )
