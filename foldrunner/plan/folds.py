"""The folds that data brings along: in a column, or as separate lists."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foldrunner.errors import DataError, listing
from foldrunner.plan.cases import Cases, is_missing
from foldrunner.plan.datalists.decathlon import SIDES
from foldrunner.plan.names import is_fold_name, is_side_name, natural_order, quoted, simplified
from foldrunner.spelling import spell

_TRAINING_ONLY = -1  # as in scikit-learn's PredefinedSplit
_MOST_LIKELY_FOLDS = 20
_OTHER_WORDS = ("folder", "food", "flood", "field")


@dataclass(frozen=True)
class Given:
    source: str
    pairs: Iterable[Any]
    is_holdout: bool = False


def own_folds(cases: Cases) -> Given | None:
    """Refuses a column that may hold folds under another name, rather than drawing new ones beside it."""
    if cases.datalist and cases.datalist.splits:
        splits = cases.datalist.splits
        return Given(f"the lists in {cases.datalist.path.name}", splits, is_holdout=len(splits) == 1)
    named = [name for name in cases.columns if is_fold_name(name)]
    if len(named) > 1:
        raise DataError(f"The data has the fold columns {listing(map(quoted, named))}. Name one of them as cv.")
    if named:
        return from_column(cases, named[0])
    if (likely := _likely_fold_column(cases)) is not None:
        raise DataError(
            f"The data has no column 'fold', but {quoted(likely)} looks like one. "
            f"Did you mean {spell('cv', likely, quoted)}? To draw new folds, pass their number as {spell('cv')}."
        )
    return None


def overridden_folds(cases: Cases, sides: Sequence[tuple[Any, Any]]) -> str | None:
    """Where the data has folds of its own, if they are not these."""
    if cases.datalist and cases.datalist.splits:
        candidates = [own_folds(cases)]
    else:
        candidates = [_column_or_none(cases, name) for name in cases.columns if is_fold_name(name)]
    wanted = {np.sort(val).tobytes() for _, val in sides}
    for given in candidates:
        if given and {np.sort(np.asarray(val, np.int64)).tobytes() for _, val in given.pairs} == wanted:
            return None
    if not candidates:
        return None
    return candidates[0].source if candidates[0] else "a fold column"


def _column_or_none(cases: Cases, name: str) -> Given | None:
    try:
        return from_column(cases, name)
    except DataError:  # drawing new folds is the way out of a broken column
        return None


def _likely_fold_column(cases: Cases) -> Any:
    for name in cases.columns:
        word = simplified(name)
        is_near = word not in _OTHER_WORDS and (
            bool(
                re.search(r"folds?(id|idx|index|no|nr|num|number)?$", word) and not re.search("scaffold|manifold", word)
            )
            or (word[:1] in "fk" and bool(difflib.get_close_matches(word, ("fold", "kfold"), cutoff=0.75)))
        )
        if not (is_near or is_side_name(name)):
            continue
        values = [value for value in cases.column(name) if not is_missing(value)]
        distinct = {str(_as_fold(value)) for value in values}
        if not 1 < len(distinct) <= _MOST_LIKELY_FOLDS or any(isinstance(_as_fold(v), float) for v in values):
            continue
        if is_near or word == "split" or all(simplified(value) in SIDES for value in distinct):
            return name
    return None


def _as_fold(value: Any) -> Any:
    """1, 1.0 and "1" are one fold."""
    if isinstance(value, str):
        value = value.strip()
        return int(value.partition(".")[0]) if re.fullmatch(r"-?[0-9]{1,18}(\.0+)?", value) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def from_column(cases: Cases, name: str) -> Given:
    source = f"the column {quoted(name)}"
    values = [_as_fold(value) for value in cases.values(name, "cv")]
    if is_fold_name(name):
        _refuse_strays(cases, source, values)
    numbered = all(type(value) is int for value in values)
    keys: list[Any] = values if numbered else [str(value) for value in values]
    folds = sorted(set(keys) - {_TRAINING_ONLY}) if numbered else sorted(set(keys), key=natural_order)
    if len(set(keys)) < 2:
        raise DataError(
            f"Every case has {quoted(values[0])} in {source}, so there is nothing to train on. "
            "Give it two or more folds, or pass a number as cv to draw new ones."
        )
    if not numbered:
        sides = {fold: SIDES.get(simplified(fold)) for fold in folds}
        if "train" in sides.values() and None not in sides.values() and len(set(sides.values())) > 1:
            return _holdout(source, [sides[key] for key in keys])
        _refuse_two_spellings(cases, source, keys)
    elif is_fold_name(name):
        _refuse_gaps(cases, source, values, folds)
    number_of = {fold: number for number, fold in enumerate(folds)}
    codes = np.array([number_of.get(key, _TRAINING_ONLY) for key in keys])
    return Given(source, ((np.flatnonzero(codes != n), np.flatnonzero(codes == n)) for n in range(len(folds))))


def _holdout(source: str, sides: list[str | None]) -> Given:
    """Test cases stay out of it, unless there are no others to validate on."""
    held_out = "val" if "val" in sides else "test"
    pair = [[index for index, side in enumerate(sides) if side == wanted] for wanted in ("train", held_out)]
    return Given(source, [pair], is_holdout=True)


def _refuse_strays(cases: Cases, source: str, values: list[Any]) -> None:
    mostly_numbers = sum(type(value) is int for value in values) * 2 >= len(values)
    for index, value in enumerate(values):
        if (value < _TRAINING_ONLY) if type(value) is int else (mostly_numbers or not isinstance(value, str)):
            raise DataError(
                f"{cases.place(index)} has {quoted(value)} in {source}. "
                "Folds are all whole numbers from 0 or 1, or all names."
            )


def _refuse_gaps(cases: Cases, source: str, values: list[Any], folds: list[int]) -> None:
    for expected, fold in enumerate(folds, min(folds[0], 1)):
        if fold != expected:
            raise DataError(
                f"{cases.place(values.index(fold))} has fold {fold} in {source}, but fold {expected} is empty. "
                "Add its cases, or number the folds without a gap."
            )


def _refuse_two_spellings(cases: Cases, source: str, names: list[str]) -> None:
    spellings: dict[str, str] = {}
    for name in dict.fromkeys(names):
        if (first := spellings.setdefault("".join(name.casefold().split()), name)) != name:
            raise DataError(
                f"{cases.place(names.index(name))} has {quoted(name)} in {source}, and an earlier case has "
                f"{quoted(first)}. Spell each fold one way."
            )
