"""Turns `cv`, `groups` and `stratify` into splits, and checks each one.

scikit-learn draws the splits. Folds that exist already are used as they are.
"""

from __future__ import annotations

import copy
import hashlib
import itertools
import numbers
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foldrunner.core.options.checks import MAX_TRIALS, limit_trials, spell, whole_number
from foldrunner.core.options.units import plural
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import SplitInfo, Stage
from foldrunner.core.trial.trial import take
from foldrunner.data import folds as own
from foldrunner.data.cases import Cases, Indices, group_labels
from foldrunner.data.names import quoted
from foldrunner.data.split_file import read_splits_file
from foldrunner.errors import ArgumentError, DataError

_DEFAULT_FOLDS = 5
_MAX_INDICES = 200_000_000  # 1.5 GiB


@dataclass(frozen=True)
class Split:
    """Holds one (repeat, fold) with its training and validation cases. A run without data has no indices."""

    repeat: int
    fold: int
    train: Indices | None = None
    val: Indices | None = None
    stage: Stage = "cv"
    inner_fold: int | None = None
    is_of_refit: bool = False
    test_digest: str = ""  # of a refit's test cases, which its indices do not tell apart
    test_case_digests: tuple[str, ...] = ()  # of each, to tell which refits were scored on the same ones

    def info(self, run_seed: int) -> SplitInfo:
        """Returns what a run stores of this split, with the seed of its trials."""
        place = f"{run_seed}/{self.repeat}/{self.fold}"
        if self.inner_fold is not None:
            place += f"/{self.inner_fold}"
        seed = int(hashlib.sha256(place.encode()).hexdigest()[:8], 16) >> 1  # 31 bits, which every library accepts
        if self.train is None or self.val is None:
            return SplitInfo(self.repeat, self.fold, seed)
        content = self.train.astype("<i8").tobytes() + b"/" + self.val.astype("<i8").tobytes()
        digest = hashlib.sha256(content + self.test_digest.encode()).hexdigest()[:16]
        sizes = len(self.train), len(self.val)
        return SplitInfo(self.repeat, self.fold, seed, *sizes, digest, self.stage, self.inner_fold, self.is_of_refit)

    def describe(self) -> str:
        return "the refit" if self.stage == "refit" else self.info(0).describe()


@dataclass(frozen=True)
class Division:
    """Holds the splits of some data, and how they came about."""

    sides: list[tuple[Indices, Indices]]
    repeats: int
    source: str
    column: Any = None  # that the splits come from

    def named_sides(self) -> Iterator[tuple[str, Indices, Indices]]:
        for split, (train, val) in zip(self.splits, self.sides, strict=True):
            name = f"fold {split.fold}"
            if self.repeats > 1:
                name += f" of repeat {split.repeat}"
            yield name, train, val

    @property
    def splits(self) -> list[Split]:
        folds = len(self.sides) // self.repeats
        return [Split(*divmod(number, folds), *pair) for number, pair in enumerate(self.sides)]


def splits_without_data(cv: Any, repeats: int, configs: int) -> list[Split]:
    if cv is not None and not isinstance(cv, numbers.Integral):
        raise ArgumentError(f"Without data, {spell('cv')} can only be a number of folds. Pass the cases as data.")
    folds = 1 if cv is None else whole_number(cv, "cv")
    limit_trials(configs, folds * repeats)
    return [Split(repeat, fold) for repeat in range(repeats) for fold in range(folds)]


def divide(
    cases: Cases, cv: Any, groups: list[Any] | None, classes: list[Any] | None, repeats: int, seed: int, configs: int
) -> Division:
    """Takes the splits that `cv` names, or draws them. `configs` counts towards the limit on trials."""
    given = _given(cases, cv)
    pairs: Iterable[Any]
    expected, drawn_repeats, seeds = 1, 1, repeats  # splits that cannot be drawn again are repeated with other seeds
    if given is None and (cv is None or isinstance(cv, numbers.Number)):
        folds = whole_number(_DEFAULT_FOLDS if cv is None else cv, "cv", least=2)
        limit_trials(configs, folds * repeats)
        source = f"{_splitter_name(groups, classes)} with seed {seed}"
        pairs = _shuffled_pairs(cases.count, folds, groups, classes, repeats, seed)
        limit_indices(min(folds, cases.count) * repeats * cases.count, source)
        drawn_repeats, seeds = repeats, 1
    elif given:
        source, pairs = given.source, given.pairs
        limit_indices(given.listed, source)
        if given.repeats > 1:
            if repeats not in (1, given.repeats):
                raise ArgumentError(f"There are {given.repeats} repeats in {source}. Leave {spell('repeats')} out.")
            drawn_repeats, seeds = given.repeats, 1
    else:
        source, pairs = type(cv).__name__, _splitter_pairs(cv, _features_of(cases), groups, classes)
        drawn_repeats = getattr(cv, "n_repeats", 1)
        expected = _foreseen_splits(cv, cases, groups)
        limit_trials(configs, expected)

    sides = _checked_pairs(pairs, source, cases, configs, expected)
    if not (isinstance(drawn_repeats, int) and drawn_repeats > 0 and len(sides) % drawn_repeats == 0):
        drawn_repeats = 1
    limit_trials(configs, len(sides) * seeds)
    limit_indices(sum(len(train) + len(val) for train, val in sides) * seeds, source)
    return Division(sides * seeds, drawn_repeats * seeds, source, given.column if given else None)


def inner_splits(
    cases: Cases, outer: Split, inner_cv: Any, groups: list[Any] | None, classes: list[Any] | None, seed: int
) -> list[Split]:
    """Draws the inner splits of nested cross-validation from one split's training cases.

    Their indices count in the whole data, as all indices do.
    """
    assert outer.train is not None
    # A case that is listed twice for training must not be on both inner sides. The order is scikit-learn's.
    train = outer.train[np.sort(np.unique(outer.train, return_index=True)[1])]
    groups, classes = values_at(groups, train), values_at(classes, train)
    if isinstance(inner_cv, int):
        pairs = _shuffled_pairs(len(train), inner_cv, groups, classes, 1, seed, "inner_cv")
    else:  # a copy, so that a splitter with a generator draws alike however many splits came before
        pairs = _splitter_pairs(copy.deepcopy(inner_cv), take(_features_of(cases), train.tolist()), groups, classes)
    try:
        sides = _checked_pairs(pairs, spell("inner_cv"), Cases(np.arange(len(train))), configs=1, expected=1)
    except DataError as error:
        raise DataError(f"In the training cases of {outer.describe()}: {error}") from None
    return [
        Split(outer.repeat, outer.fold, train[inner_train], train[inner_val], "inner", number, outer.stage == "refit")
        for number, (inner_train, inner_val) in enumerate(sides)
    ]


def values_at(values: list[Any] | None, indices: Indices) -> list[Any] | None:
    return None if values is None else [values[index] for index in indices]


def _checked_pairs(
    pairs: Iterable[Any], source: str, cases: Cases, configs: int, expected: int
) -> list[tuple[Indices, Indices]]:
    """Checks each pair of indices. The limits are checked after each pair, as a generator may be endless."""
    sides, indices = [], 0
    for number, pair in enumerate(itertools.islice(pairs, MAX_TRIALS + 1)):
        limit_trials(configs, number + 1)
        sides.append(_checked_pair(pair, f"Split {number} from {source}", cases))
        indices += sum(map(len, sides[-1]))
        # The first split foretells the size of all that are expected, before they take any memory.
        limit_indices(indices * expected if number == 0 else indices, source)
    if not sides:
        raise DataError(f"{spell('cv')} gave no splits. A generator of splits can be used only once.")
    return sides


def limit_indices(count: int, source: str) -> None:
    if count > _MAX_INDICES:
        raise DataError(f"The splits from {source} list over {_MAX_INDICES:,} cases in all. Use fewer folds.")


def _foreseen_splits(splitter: Any, cases: Cases, groups: list[Any] | None) -> int:
    """Returns how many splits there are at least.

    Only known splitters are asked: their first split is about as large as any.
    """
    if not type(splitter).__module__.startswith(("sklearn.", "foldrunner.")):
        return 1
    try:
        return int(splitter.get_n_splits(range(cases.count), None, None if groups is None else group_labels(groups)))
    except (ValueError, TypeError):  # splitting fails too, and says why
        return 1


def _given(cases: Cases, cv: Any) -> own.Given | None:
    """Returns the splits that exist already, or `None` if they are to be drawn."""
    if cv is None and cases.datalist and cases.datalist.splits_file:
        return read_splits_file(cases.datalist.splits_file, cases)
    if cv is None:
        return own.own_folds(cases)
    if isinstance(cv, str) and (cases.find_column(cv) is not None or not _is_meant_as_path(cv)):
        return own.from_column(cases, cv)
    if isinstance(cv, (str, os.PathLike)):
        return read_splits_file(cv, cases)
    if isinstance(cv, numbers.Number) or (hasattr(cv, "split") and not isinstance(cv, (type, bytes))):
        return None
    if isinstance(cv, Iterable) and not isinstance(cv, (bytes, Mapping)):
        return own.Given(spell("cv"), cv, listed=_listed_in(cv))
    raise ArgumentError(
        f"{spell('cv')} must be a number, a splitter such as KFold(5), a column name, a splits file or "
        f"(train, val) pairs, not {quoted(cv)}."
    )


def _listed_in(pairs: Iterable[Any]) -> int:
    """Counts the indices in ranges, which take no memory until they become arrays."""
    if not isinstance(pairs, Sequence):  # a generator would be used up
        return 0
    listed = 0
    for pair in pairs:
        if isinstance(pair, Sequence):
            listed += sum(len(side) for side in pair if isinstance(side, range))
    return listed


def _is_meant_as_path(text: str) -> bool:
    return (
        os.sep in text
        or text.lower().endswith((".json", ".pkl", ".csv"))
        or os.path.isfile(text)
        or RunFolder(text).has_manifest()
    )


def _class_labels(values: list[Any]) -> NDArray[Any]:
    """Returns the classes as an array. Several labels per case stay a matrix, which multi-label splitters take."""
    is_matrix = all(isinstance(value, list) for value in values) and len(set(map(len, values))) == 1
    return np.asarray(values) if is_matrix else group_labels(values)


def _splitter_name(groups: list[Any] | None, classes: list[Any] | None) -> str:
    name = "KFold" if groups is None else "GroupKFold"
    return name if classes is None else f"Stratified{name}"


def _shuffled_pairs(
    count: int,
    folds: int,
    groups: list[Any] | None,
    classes: list[Any] | None,
    repeats: int,
    seed: int,
    option: str = "cv",
) -> Iterator[Any]:
    units, noun = (count, "case") if groups is None else (len(np.unique(group_labels(groups))), "group")
    if units < folds:
        raise DataError(
            f"{spell(option, folds)} needs {folds} {noun}s, but the data has {plural(units, noun)}. Use fewer folds."
        )
    for at, value in enumerate(classes or ()):
        if is_measure(value):
            raise DataError(
                f"{spell('stratify')} needs classes, but case {at} has {value}. Put the values into bins first."
            )
    from sklearn import model_selection

    generator = np.random.RandomState(seed)
    for _ in range(repeats):
        splitter = getattr(model_selection, _splitter_name(groups, classes))(
            folds, shuffle=True, random_state=generator
        )
        yield from _splitter_pairs(splitter, np.zeros(count), groups, classes)


def is_measure(value: Any) -> bool:
    return isinstance(value, float) and not value.is_integer()


def _features_of(cases: Cases) -> Any:
    """Returns what a splitter gets as `X`.

    A dataset gives way to its list or to positions, so that nothing is loaded.
    """
    if hasattr(cases.data, "shape") or cases.datalist:
        return cases.data
    return np.arange(cases.count) if cases.rows is None else cases.rows


def _splitter_pairs(splitter: Any, features: Any, groups: list[Any] | None, classes: list[Any] | None) -> Iterator[Any]:
    name = type(splitter).__name__
    if "Stratified" in name and classes is None:
        raise ArgumentError(f"{name} needs each case's class. Pass it as {spell('stratify')}.")
    if "Group" in name and groups is None:
        raise ArgumentError(f"{name} needs each case's group. Pass it as {spell('groups')}.")
    class_array = None if classes is None else _class_labels(classes)
    group_array = None if groups is None else group_labels(groups)

    def start() -> Iterator[Any]:  # a generator, so that an error of the call itself is caught below too
        yield from splitter.split(features, class_array, group_array)

    pairs = start()
    while True:
        try:
            with warnings.catch_warnings():  # the balance and the audit show what came of it
                warnings.filterwarnings("ignore", "The least populated class|The groups parameter is ignored")
                pair = next(pairs)
        except StopIteration:
            return
        except (ValueError, TypeError) as error:
            raise DataError(f"{name} cannot split this data: {error}") from None
        yield pair


def _checked_pair(pair: Any, subject: str, cases: Cases) -> tuple[Indices, Indices]:
    try:
        train, val = (_as_array(side, cases) for side in pair)
    except (TypeError, ValueError):
        raise DataError(f"{subject} is {quoted(pair)}, not a pair of training and validation indices.") from None
    train = _checked_side(train, subject, "training", cases.count)
    val = _checked_side(val, subject, "validation", cases.count)
    indices, counts = np.unique(val, return_counts=True)
    if counts.max() > 1:  # on the training side that is oversampling
        raise DataError(f"{subject} validates case {indices[counts.argmax()]} more than once. List it once.")
    return train, val


def _as_array(side: Any, cases: Cases) -> NDArray[Any]:
    if isinstance(side, (set, frozenset)):
        return np.asarray(sorted(side))
    array = np.asarray(side)
    is_mask = array.dtype == bool and array.shape == (cases.count,)
    return np.asarray(cases.aligned(side, "cv")) if is_mask else array


def _checked_side(side: NDArray[Any], subject: str, name: str, count: int) -> Indices:
    if side.dtype == bool and side.shape == (count,):
        side = np.flatnonzero(side)
    if side.size == 0:
        raise DataError(f"{subject} has an empty {name} side. Use fewer folds, or give that one cases.")
    if side.ndim != 1 or side.dtype.kind not in "iu":
        raise DataError(f"{subject}: the {name} side must be a flat list of whole numbers, the positions of cases.")
    outside = side[(side < 0) | (side >= count)]
    if outside.size:
        raise DataError(f"{subject} has the {name} index {outside[0]}, but the cases are 0 to {count - 1}.")
    return side.astype(np.int64)
