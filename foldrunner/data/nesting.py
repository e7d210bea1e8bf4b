"""The inner splits of nested cross-validation, drawn from one split's training cases alone."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from foldrunner.core.options.spelling import spell
from foldrunner.core.trial.subsets import take
from foldrunner.data.audit import find_leaks
from foldrunner.data.case_codes import Labels
from foldrunner.data.cases import Cases
from foldrunner.data.held_out import values_at
from foldrunner.data.identity import fingerprints
from foldrunner.data.overlap import Overlap
from foldrunner.data.splits import (
    Division,
    Split,
    checked_pairs,
    features_of,
    shuffled_pairs,
    splitter_pairs,
)
from foldrunner.errors import DataError


def inner_splits(
    cases: Cases, outer: Split, inner_cv: Any, groups: list[Any] | None, classes: list[Any] | None, seed: int
) -> list[Split]:
    """Their indices count in the whole data, as all indices do."""
    assert outer.train is not None
    # A case that is listed twice for training must not be on both inner sides. The order is scikit-learn's.
    train = outer.train[np.sort(np.unique(outer.train, return_index=True)[1])]
    groups, classes = values_at(groups, train), values_at(classes, train)
    if isinstance(inner_cv, int):
        pairs = shuffled_pairs(len(train), inner_cv, groups, classes, 1, seed, "inner_cv")
    else:  # a copy, so that a splitter with a generator draws alike however many splits came before
        pairs = splitter_pairs(copy.deepcopy(inner_cv), take(features_of(cases), train.tolist()), groups, classes)
    try:
        sides = checked_pairs(pairs, spell("inner_cv"), Cases(np.arange(len(train))), configs=1, expected=1)
    except DataError as error:
        raise DataError(f"In the training cases of {_name(outer)}: {error}") from None
    return [
        Split(outer.repeat, outer.fold, train[inner_train], train[inner_val], "inner", number, outer.stage == "refit")
        for number, (inner_train, inner_val) in enumerate(sides)
    ]


def inner_leaks(
    cases: Cases, division: Division, nested: Sequence[tuple[Split, list[Split]]], groups: list[Any] | None
) -> Iterator[str]:
    """`nested` has each outer split with its inner ones. At most one finding for each."""
    prints = fingerprints(cases)
    labels = None if groups is None else Labels.as_split_by(groups)
    for outer, inner in nested:
        for leak, _ in find_leaks(cases, _as_division(inner, division), prints, labels):
            yield f"Among the inner splits of {_name(outer)}: {leak}"
            break


def inner_doubts(cases: Cases, division: Division, outer: Split, inner: list[Split]) -> list[str]:
    """For a run without groups, whose own folds may keep together what the inner ones part."""
    overlap = Overlap(cases, _as_division(inner, division), None, None, None, held_out=np.zeros(0, np.int64))
    return [f"Among the inner splits of {_name(outer)}: {doubt}" for doubt in overlap.crossing_subjects()]


def _as_division(inner: list[Split], outer: Division) -> Division:
    sides = [(split.train, split.val) for split in inner if split.train is not None and split.val is not None]
    return replace(outer, sides=sides, repeats=1)


def _name(outer: Split) -> str:
    return "the refit" if outer.stage == "refit" else outer.info(0).describe()
