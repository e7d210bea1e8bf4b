"""Finds the folds that data brings along: in a column, under whatever name, or as separate lists.

People compare scores on such folds with published ones. So a fault in the folds is refused rather than mended, and no
new folds are drawn beside them unnoticed.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foldrunner.core.options.checks import spell
from foldrunner.core.options.matching import natural_order, simplified
from foldrunner.data.cases import Cases, is_missing
from foldrunner.data.names import is_fold_name, is_side_name, marked_side, quoted, words
from foldrunner.errors import DataError, listing

_TRAINING_ONLY = -1  # as in scikit-learn's PredefinedSplit
_IN_NO_SPLIT = -2

_MOST_LIKELY_FOLDS = 20
_MOST_POSSIBLE_FOLDS = 100
_SAMPLE = 1000  # cases, which mostly show that a column has too many values
_FOLD_WORD = re.compile(r"(k|cv|strat|group|val|test)*folds?(id|idx|index|no|nr|num|number)?")
_SPLIT_WORDS = {"cv", "split", "splits", "partition", "crossval", "xval", "skf"}
# These give "fold" another meaning, as in fold_change or skin_fold.
_MEASURE_WORDS = {"change", "increase", "enrichment", "dilution", "skin", "vocal", "nail", "protein"}
_FLAG_WORDS = {"is", "in", "for", "use", "set", "flag"}
_YES, _NO = {"1", "true", "yes"}, {"0", "false", "no"}
_YES_AND_NO = ({"1", "0"}, {"true", "false"}, {"yes", "no"})
_FOLD_VALUE = re.compile(r"(k?fold|cv|split)[0-9]+")


@dataclass(frozen=True)
class Given:
    """Holds splits that exist already. `source` says where, for messages."""

    source: str
    pairs: Iterable[Any]
    listed: int = 0  # cases on all sides together, where that is known before the pairs are made
    column: Any = None
    repeats: int = 1  # that the pairs make up


def own_folds(cases: Cases) -> Given | None:
    """Returns the data's own folds, if it has any. Refuses a column that may hold folds under another name."""
    if cases.datalist and cases.datalist.splits:
        return Given(f"the lists in {cases.datalist.path.name}", cases.datalist.splits)
    named = own_fold_column(cases)
    if named is not None:
        return from_column(cases, named)
    if per_fold := _columns_per_fold(cases):
        return Given(f"the columns {listing(map(quoted, per_fold))}", per_fold.values())
    for name in cases.descriptive_columns:
        if _may_hold_folds(cases, name):
            raise DataError(
                f"The data has no column 'fold', but {quoted(name)} looks like one. "
                f"Did you mean {spell('cv', name, quoted)}? To draw new folds, pass their number as {spell('cv')}."
            )
    return None


def own_fold_column(cases: Cases) -> Any:
    """Returns the column that is called `fold` or `kfold`, or `None`."""
    named = [name for name in cases.columns if is_fold_name(name)]
    if len(named) > 1:
        raise DataError(
            f"The data has the fold columns {listing(map(quoted, named))}. Name one of them as {spell('cv')}."
        )
    return named[0] if named else None


def _columns_per_fold(cases: Cases) -> dict[Any, list[list[int]]]:
    """Returns the split of each column such as `fold1` or `split_2`, if those have sides, or are one-hot."""
    names = sorted((name for name in cases.columns if _FOLD_VALUE.fullmatch(simplified(name))), key=natural_order)
    if len(names) < 2:
        return {}
    sides = {name: [marked_side(value) for value in cases.column(name)] for name in names}
    if not all({"train"} < set(column) and None not in column for column in sides.values()):
        if not all({simplified(value) for value in _few_values(cases.column(name))} <= _YES | _NO for name in names):
            return {}
        is_set = np.array([[simplified(as_fold(value)) in _YES for value in cases.column(name)] for name in names])
        if len(names) > 2 and ((~is_set).sum(axis=0) == 1).all():  # the ones mark the training cases
            is_set = ~is_set
        if is_set.sum(axis=0).max() != 1:
            return {}
        sides = {
            name: np.where(row, "val", "train").tolist() for name, row in zip(names, is_set, strict=True) if row.any()
        }
    return {name: _holdout(column) for name, column in sides.items()}


def from_column(cases: Cases, name: str) -> Given:
    """Makes a split of each fold in a column, or one split of a column of train, val and test."""
    source, column = f"the column {quoted(name)}", cases.find_column(name)
    # As in Auto3DSeg, a case without the key is always in training. An empty value is refused.
    absent = _TRAINING_ONLY if is_fold_name(name) else None
    values = [as_fold(value) for value in cases.values(name, "cv", absent)]
    if len(set(map(str, values))) < 2:
        raise DataError(
            f"Every case has {quoted(values[0])} in {source}, so there is nothing to train on. Give it two or more "
            f"folds, or -1 for cases that are always in training, or pass a number as {spell('cv')} to draw new ones."
        )
    if _FOLD_VALUE.fullmatch(simplified(name)) and column in (per_fold := _columns_per_fold(cases)):
        return Given(source, [per_fold[column]], column=column)
    sides = [marked_side(value) for value in values]
    if flagged := _flagged_side(name, _few_values(values)):
        other = "val" if flagged == "train" else "train"
        sides = [flagged if simplified(value) in _YES else other for value in values]
    if "train" in sides and None not in sides and len(set(sides)) > 1:
        return Given(source, [_holdout(sides)], column=column)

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
        if is_fold_name(name) or is_side_name(name):
            _refuse_sides_as_folds(source, folds)

    number_of = {fold: number for number, fold in enumerate(folds)}
    codes = np.full(cases.count, _IN_NO_SPLIT)
    codes[list(used)] = [number_of.get(value, _TRAINING_ONLY) for value in used.values()]
    pairs = (
        (np.flatnonzero((codes != number) & (codes != _IN_NO_SPLIT)), np.flatnonzero(codes == number))
        for number in range(len(folds))
    )
    return Given(source, pairs, listed=len(folds) * len(used), column=column)


def _holdout(sides: list[str | None]) -> list[list[int]]:
    """Returns the one split of a column of sides. Test cases are validated only if there are no others."""
    held_out = "val" if "val" in sides else "test"
    return [[index for index, side in enumerate(sides) if side == wanted] for wanted in ("train", held_out)]


def _refuse_sides_as_folds(source: str, folds: list[Any]) -> None:
    """Refuses names such as `external_test` beside `fold0`. Folds that are all called so, as `val1` to `val5`, pass."""
    sides = [fold for fold in folds if any(map(marked_side, words(fold)))]
    if sides and len({tuple(words(fold)) for fold in folds}) > 1:
        raise DataError(
            f"In {source}, {listing(map(quoted, sides))} would be a fold: validated once, and in training otherwise. "
            "Mark cases that are in no split as 'test', and call the others 'train' and 'val', or number their folds."
        )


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


def as_fold(value: Any) -> Any:
    """Normalises a fold's value: 1, 1.0 and '1' are one fold."""
    if isinstance(value, str):
        value = value.strip()
        return int(value.partition(".")[0]) if re.fullmatch(r"-?[0-9]{1,18}(\.0+)?", value) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _may_hold_folds(cases: Cases, name: Any) -> bool:
    """Tells whether a column's values are those of folds or sides, or its values and its name together."""
    values = _few_values(cases.column(name))
    if len(values) < 2 or is_fold_name(name):
        return False
    if _are_sides(values) or sum(bool(_FOLD_VALUE.fullmatch(simplified(value))) for value in values) > 1:
        return True
    if _flagged_side(name, values):
        return True
    named = set(words(name))
    numbers = sorted(value for value in values if type(value) is int and value >= 0)
    has_gaps = bool(numbers) and (numbers[0] > 1 or numbers[-1] - numbers[0] >= len(numbers))
    if named & _MEASURE_WORDS or has_gaps or any(isinstance(value, float) for value in values):
        return False
    if any(map(_FOLD_WORD.fullmatch, named)) or named == {"split"}:
        return True
    # Under a name such as cv_death, two values are a yes and a no, and words are findings.
    is_numbered = all(len(str(value)) <= 2 for value in values)
    return is_numbered and bool(named & _SPLIT_WORDS) and (len(values) > 2 or len(named) == 1)


def _few_values(column: list[Any]) -> set[Any]:
    """Returns a column's distinct values, or none if they are too many for folds, or are not words or numbers."""
    try:
        values = {value for value in dict.fromkeys(column[:_SAMPLE]) if not is_missing(value)}
        if len(values) <= _MOST_POSSIBLE_FOLDS:
            values = {value for value in dict.fromkeys(column) if not is_missing(value)}
    except TypeError:  # lists or arrays
        return set()
    if len(values) > _MOST_POSSIBLE_FOLDS:
        return set()
    if not all(isinstance(value, (str, int, float, np.generic)) for value in values):
        return set()
    return {as_fold(value.item() if isinstance(value, np.generic) else value) for value in values}


def _are_sides(values: set[Any]) -> bool:
    sides = {marked_side(word) for value in values for word in words(value)} - {None}
    return len(values) <= _MOST_LIKELY_FOLDS and "train" in sides and len(sides) > 1


def _flagged_side(name: Any, values: set[Any]) -> str | None:
    """Returns the side that a column such as `is_test` says yes or no to."""
    named = [word for word in words(name) if word not in _FLAG_WORDS]
    if words(name) in (["test"], ["valid"]):  # as likely a finding
        return None
    if len(named) != 1 or {simplified(value) for value in values} not in _YES_AND_NO:
        return None
    return marked_side(named[0])


def marked_test_cases(cases: Cases, cv_column: Any) -> NDArray[np.bool_]:
    """Returns a mask of the cases that a column marks as test. If `cv_column` marks any, it alone decides."""
    by_family: dict[tuple[str, ...], NDArray[np.bool_]] = {}
    for name in cases.descriptive_columns:
        column = cases.column(name)
        values = _few_values(column)
        marks = set()
        if _flagged_side(name, values) == "test":
            marks = {value for value in values if simplified(value) in _YES}
        elif name == cv_column or is_side_name(name) or is_fold_name(name) or _are_sides(values):
            marks = {value for value in values if marked_side(value) == "test"}
        if not marks:
            continue
        marked = np.array([not is_missing(value) and as_fold(value) in marks for value in column])
        if name == cv_column:
            return marked
        # Where `split_0` and `split_1` mark other cases, those take turns and are no test set.
        family = tuple(words(name))
        by_family[family] = by_family.get(family, marked) & marked
    return functools.reduce(np.logical_or, by_family.values(), np.zeros(cases.count, bool))
