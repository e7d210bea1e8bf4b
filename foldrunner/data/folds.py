"""Finds the folds that data brings along: in a column, under whatever name, or as separate lists.

People compare scores on such folds with published ones. So a fault in the folds is refused rather than mended, and no
new folds are drawn beside them unnoticed.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foldrunner.core.options.checks import spell
from foldrunner.core.options.matching import natural_order, simplified
from foldrunner.data.cases import Cases, is_missing
from foldrunner.data.names import SIDES, is_fold_name, is_side_name, marked_side, quoted, words
from foldrunner.errors import DataError, listing

_TRAINING_ONLY = -1  # as in scikit-learn's PredefinedSplit
_IN_NO_SPLIT = -2

_MOST_LIKELY_FOLDS = 20
_MOST_POSSIBLE_FOLDS = 100
_SAMPLE = 1000  # cases, which mostly show that a column has too many values
_OTHER_WORDS = ("folder", "food", "flood", "field")  # close to "fold", but words of their own
_FOLD_WORD = re.compile(r"(k|cv|strat|group|val|test)*folds?(id|idx|index)?")
_SPLIT_WORDS = {"cv", "split", "splits", "partition", "crossval", "xval", "skf"}
# These give "fold" another meaning, as in fold_change or skin_fold.
_MEASURE_WORDS = {"change", "increase", "enrichment", "dilution", "skin", "vocal", "nail", "protein"}
_FLAG_WORDS = {"is", "in", "for", "use", "set", "flag"}
_YES_AND_NO = ({"1", "0"}, {"true", "false"}, {"yes", "no"})
_FOLD_VALUE = re.compile(r"(k?fold|cv|split)[0-9]+")


@dataclass(frozen=True)
class Given:
    """Holds splits that exist already. `source` says where, for messages."""

    source: str
    pairs: Iterable[Any]
    is_holdout: bool = False
    listed: int = 0  # cases on all sides together, where that is known before the pairs are made
    column: Any = None
    warnings: Sequence[str] = ()


def own_folds(cases: Cases) -> Given | None:
    """Returns the data's own folds, if it has any. Refuses a column that may hold folds under another name."""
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
    likely = _likely_fold_column(cases)
    if likely is not None:
        raise DataError(
            f"The data has no column 'fold', but {quoted(likely)} looks like one. "
            f"Did you mean {spell('cv', likely, quoted)}? To draw new folds, pass their number as {spell('cv')}."
        )
    return None


def overridden_folds(cases: Cases, sides: Sequence[tuple[Any, Any]], source: str, is_drawn: bool) -> str | None:
    """Returns a warning if the data has, or seems to have, folds of its own that differ from `sides`."""
    instead = f"but these splits come from {source}"
    leave_out = f"To use its own, leave {spell('cv')} out."
    if cases.datalist and cases.datalist.splits:
        if _are_same(cases.datalist.splits, sides):
            return None
        return f"The data has its own folds in the lists in {cases.datalist.path.name}, {instead}. {leave_out}"
    if cases.datalist and cases.datalist.splits_file and is_drawn:
        return f"nnU-Net has splits of this data in {cases.datalist.splits_file}, {instead}. {leave_out}"

    named = [name for name in cases.columns if is_fold_name(name)]
    columns = named + (_possible_fold_columns(cases) if is_drawn else [])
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
    """Returns the one split of a column of sides. Test cases are validated only if there are no others."""
    held_out = "val" if "val" in sides else "test"
    return [[index for index, side in enumerate(sides) if side == wanted] for wanted in ("train", held_out)]


def _sides_as_folds(source: str, folds: list[Any]) -> list[str]:
    """Warns of names such as `external_test` beside `fold0`.

    Folds that are all called so, as `val1` to `val5`, pass.
    """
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


def as_fold(value: Any) -> Any:
    """Normalises a fold's value: 1, 1.0 and '1' are one fold."""
    if isinstance(value, str):
        value = value.strip()
        return int(value.partition(".")[0]) if re.fullmatch(r"-?[0-9]{1,18}(\.0+)?", value) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _likely_fold_column(cases: Cases) -> Any:
    """Returns a column whose name leaves so little doubt that the user must choose."""
    for name in cases.columns:
        word = simplified(name)
        is_near = _is_near_fold(word)
        if not (is_near or is_side_name(name)):
            continue
        values = [value for value in cases.column(name) if not is_missing(value)]
        distinct = {str(as_fold(value)) for value in values}
        if not 1 < len(distinct) <= _MOST_LIKELY_FOLDS or any(isinstance(as_fold(v), float) for v in values):
            continue
        if is_near or word == "split" or all(simplified(value) in SIDES for value in distinct):
            return name
    return None


def _is_near_fold(word: str) -> bool:
    """Tells whether a word ends in `fold`, as `strat_fold` does, or is a misspelling of `fold`."""
    if word in _OTHER_WORDS:
        return False
    if re.search(r"folds?(id|idx|index|no|nr|num|number)?$", word) and not re.search("scaffold|manifold", word):
        return True
    return word.startswith(("f", "k")) and bool(difflib.get_close_matches(word, ("fold", "kfold"), cutoff=0.75))


def _possible_fold_columns(cases: Cases) -> list[Any]:
    """Returns the columns that may hold folds, by their name and values or by their values alone."""
    likely = _likely_fold_column(cases)
    return [name for name in cases.descriptive_columns if name == likely or _may_hold_folds(cases, name)]


def _may_hold_folds(cases: Cases, name: Any) -> bool:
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
    if any(map(_FOLD_WORD.fullmatch, named)):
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


def marked_test_cases(cases: Cases, cv_column: Any) -> Iterator[tuple[Any, NDArray[np.bool_]]]:
    """Yields each column that marks cases as test, with a mask of those cases."""
    for name in cases.descriptive_columns:
        column = cases.column(name)
        values = _few_values(column)
        marks = set()
        if _flagged_side(name, values) == "test":
            marks = {value for value in values if simplified(value) in ("1", "true", "yes")}
        elif name == cv_column or is_side_name(name) or is_fold_name(name) or _are_sides(values):
            marks = {value for value in values if marked_side(value) == "test"}
        if marks:
            yield name, np.array([not is_missing(value) and as_fold(value) in marks for value in column])
