"""From `cv`, `groups` and `stratify` to splits."""

from __future__ import annotations

import hashlib
import itertools
import numbers
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foldrunner.errors import ArgumentError, DataError, listing
from foldrunner.options import whole_number
from foldrunner.plan.cases import Cases
from foldrunner.plan.configs import MAX_TRIALS, limit_trials
from foldrunner.store.records import SplitInfo

Indices = NDArray[np.int64]
_DEFAULT_FOLDS = 5


@dataclass(frozen=True)
class Split:
    repeat: int
    fold: int
    train: Indices | None = None
    val: Indices | None = None

    def info(self, run_seed: int) -> SplitInfo:
        # 31 bits, which every library accepts as a seed.
        seed = int(hashlib.sha256(f"{run_seed}/{self.repeat}/{self.fold}".encode()).hexdigest()[:8], 16) >> 1
        if self.train is None or self.val is None:
            return SplitInfo(self.repeat, self.fold, seed)
        content = self.train.astype("<i8").tobytes() + b"/" + self.val.astype("<i8").tobytes()
        digest = hashlib.sha256(content).hexdigest()[:16]
        return SplitInfo(self.repeat, self.fold, seed, len(self.train), len(self.val), digest)


def splits_without_data(cv: Any, repeats: int, configs: int) -> list[Split]:
    if cv is not None and not isinstance(cv, numbers.Integral):
        raise ArgumentError("Without data, cv can only be a number of folds. Pass the cases as data.")
    folds = 1 if cv is None else whole_number(cv, "cv")
    limit_trials(configs, folds * repeats)
    return [Split(repeat, fold) for repeat in range(repeats) for fold in range(folds)]


def make_splits(
    cases: Cases, cv: Any, groups: list[Any] | None, classes: list[Any] | None, repeats: int, seed: int, configs: int
) -> list[Split]:
    if cv is None:
        cv = next((name for name in cases.columns() if str(name).casefold() in ("fold", "kfold")), _DEFAULT_FOLDS)
    if isinstance(cv, numbers.Number):
        folds = whole_number(cv, "cv", least=2)
        limit_trials(configs, folds * repeats)
        pairs: Iterable[Any] = _shuffled(cases.count, folds, groups, classes, repeats, seed)
    elif repeats != 1:
        raise ArgumentError(f"repeats={repeats} needs cv to be a number of folds: given splits cannot be drawn again.")
    elif isinstance(cv, str):
        pairs = _from_column(cases.values(cv, "cv"), cv)
    elif hasattr(cv, "split") and not isinstance(cv, type):
        pairs = _from_splitter(cv, cases, groups, classes)
        repeats = getattr(cv, "n_repeats", 1)
    elif isinstance(cv, Iterable):
        pairs = cv
    else:
        raise ArgumentError(f"cv must be a number, a splitter, a column name or (train, val) pairs, not {cv!r}.")

    checked = []
    for number, pair in enumerate(itertools.islice(pairs, MAX_TRIALS + 1)):
        limit_trials(configs, number + 1)
        checked.append(_checked_pair(pair, number, cases.count))
    if not checked:
        raise DataError("cv gave no splits. A generator of splits can be used only once.")
    folds = len(checked) // repeats
    return [Split(*divmod(number, folds), train, val) for number, (train, val) in enumerate(checked)]


def _labels(values: list[Any] | None) -> NDArray[Any] | None:
    """As scikit-learn would see them, except that mixed types and tuples become text."""
    if values is None:
        return None
    kinds = {type(value) for value in values}
    plain = kinds <= {int, float, bool} or kinds in ({str}, {list})
    return np.asarray(values if plain else [repr(value) for value in values])


def _shuffled(
    count: int, folds: int, groups: list[Any] | None, classes: list[Any] | None, repeats: int, seed: int
) -> Iterator[Any]:
    from sklearn import model_selection

    units, noun = (count, "cases") if groups is None else (len(set(map(repr, groups))), "groups")
    if units < folds:
        raise DataError(f"cv={folds} needs at least {folds} {noun}, but there are {units}. Use fewer folds.")
    name = ("Stratified" if classes is not None else "") + ("Group" if groups is not None else "") + "KFold"
    generator = np.random.RandomState(seed)
    for _ in range(repeats):
        splitter = getattr(model_selection, name)(folds, shuffle=True, random_state=generator)
        yield from _split(splitter, np.zeros(count), groups, classes)


def _from_splitter(splitter: Any, cases: Cases, groups: list[Any] | None, classes: list[Any] | None) -> Iterator[Any]:
    features = cases.data if hasattr(cases.data, "shape") else np.arange(cases.count)
    return _split(splitter, features, groups, classes)


def _split(splitter: Any, features: Any, groups: list[Any] | None, classes: list[Any] | None) -> Iterator[Any]:
    name = type(splitter).__name__
    if "Stratified" in name and classes is None:
        raise ArgumentError(f"{name} needs each case's class. Pass it as stratify.")
    if "Group" in name and groups is None:
        raise ArgumentError(f"{name} needs each case's group. Pass it as groups.")
    try:
        yield from splitter.split(features, _labels(classes), _labels(groups))
    except ValueError as error:
        raise DataError(f"{name} cannot split this data: {error}") from None


def _from_column(values: list[Any], column: str) -> Iterator[Any]:
    names, codes = np.unique(np.asarray(_labels(values)), return_inverse=True)
    if len(names) < 2:
        raise DataError(f"The fold column {column!r} has the one value {values[0]!r}, so there is nothing to train on.")
    for code in range(len(names)):
        yield np.flatnonzero(codes != code), np.flatnonzero(codes == code)


def _checked_pair(pair: Any, number: int, count: int) -> tuple[Indices, Indices]:
    try:
        train, val = (np.asarray(side) for side in pair)
    except (TypeError, ValueError):
        raise DataError(f"Split {number} of cv is not a pair of training and validation indices.") from None
    return _checked_side(train, f"Split {number}'s training side", count), _checked_side(
        val, f"Split {number}'s validation side", count
    )


def _checked_side(side: NDArray[Any], subject: str, count: int) -> Indices:
    if side.dtype == bool and side.shape == (count,):
        side = np.flatnonzero(side)
    if side.size == 0:
        raise DataError(f"{subject} is empty.")
    if side.ndim != 1 or side.dtype.kind not in "iu":
        raise DataError(f"{subject} must be a flat list of whole numbers, the positions of cases.")
    if (outside := side[(side < 0) | (side >= count)]).size:
        raise DataError(f"{subject} has the index {outside[0]}, but the cases are 0 to {count - 1}.")
    return side.astype(np.int64)


def refuse_leakage(splits: list[Split], groups: list[Any] | None) -> None:
    labels = _labels(groups)
    for split in splits:
        assert split.train is not None and split.val is not None
        noun, shared = "cases", np.intersect1d(split.train, split.val)
        if not shared.size and labels is not None:
            noun, shared = "groups", np.intersect1d(labels[split.train], labels[split.val])
        if shared.size:
            raise DataError(
                f"Fold {split.fold} has {noun} on both its training and its validation side: {listing(shared, 5)}. "
                "That inflates the scores. Use splits that keep them apart, or pass allow_leakage=True."
            )
