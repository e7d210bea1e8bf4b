"""Columns that seem to hold folds or sides without being called `fold`, so that no new ones are drawn unnoticed."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foldrunner.core.options.matching import simplified
from foldrunner.data.cases import Cases, is_missing
from foldrunner.data.names import SIDES, is_fold_name, is_side_name, marked_side, words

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


def as_fold(value: Any) -> Any:
    """1, 1.0 and "1" are one fold."""
    if isinstance(value, str):
        value = value.strip()
        return int(value.partition(".")[0]) if re.fullmatch(r"-?[0-9]{1,18}(\.0+)?", value) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def likely_fold_column(cases: Cases) -> Any:
    """One whose name leaves so little doubt that the user must choose."""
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
    """Whether it ends in `fold`, as `strat_fold` does, or is a misspelling of it."""
    if word in _OTHER_WORDS:
        return False
    if re.search(r"folds?(id|idx|index|no|nr|num|number)?$", word) and not re.search("scaffold|manifold", word):
        return True
    return word.startswith(("f", "k")) and bool(difflib.get_close_matches(word, ("fold", "kfold"), cutoff=0.75))


def possible_fold_columns(cases: Cases) -> list[Any]:
    """All that may hold folds, by their name and values or by their values alone."""
    likely = likely_fold_column(cases)
    return [name for name in cases.telling_columns if name == likely or _may_hold_folds(cases, name)]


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
    """Empty if there are too many for folds, or if they are not words or numbers."""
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
    """The side that a column such as `is_test` says yes or no to."""
    named = [word for word in words(name) if word not in _FLAG_WORDS]
    if words(name) in (["test"], ["valid"]):  # as likely a finding
        return None
    if len(named) != 1 or {simplified(value) for value in values} not in _YES_AND_NO:
        return None
    return marked_side(named[0])


def marked_test_cases(cases: Cases, cv_column: Any) -> Iterator[tuple[Any, NDArray[np.bool_]]]:
    """Each column that marks cases as test, and which."""
    for name in cases.telling_columns:
        column = cases.column(name)
        values = _few_values(column)
        marks = set()
        if _flagged_side(name, values) == "test":
            marks = {value for value in values if simplified(value) in ("1", "true", "yes")}
        elif name == cv_column or is_side_name(name) or is_fold_name(name) or _are_sides(values):
            marks = {value for value in values if marked_side(value) == "test"}
        if marks:
            yield name, np.array([not is_missing(value) and as_fold(value) in marks for value in column])
