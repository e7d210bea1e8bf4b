"""Finds leaks from the training cases into the test cases.

Tensors and datasets are compared by what each object holds. Loading all their cases may take hours, draws random
augmentations, and may touch the GPU.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from foldrunner.core.options.checks import is_instance, spell
from foldrunner.core.trial.trial import Joined, Subset
from foldrunner.data.audit import Overlap, two_spellings
from foldrunner.data.cases import Cases, Indices, Labels
from foldrunner.data.listed_files import case_identities
from foldrunner.data.names import is_id_name, quoted, texts_in
from foldrunner.data.splits import Division
from foldrunner.errors import FoldrunnerError

_UNLIKELY, _NO_CHANCE = 0.02, 0.001
_MOST_FEATURES = 100  # more numbers than this are rarely equal by chance
_TORCH = "torch.utils.data"
_MOST_PARTS = 8  # of a case, such as its image and its mask, each from a dataset of its own


class Findings(NamedTuple):
    """Holds what the audit found: leaks, and warnings of what is only suspect."""

    leaks: list[str]
    warnings: list[str]


def groups_with_test(
    cases: Cases, apart: Cases | None, given: Any, own: list[Any] | None
) -> tuple[list[Any] | None, list[str]]:
    """Returns the data's `own` groups followed by those of the test cases `apart`, or `None` and a warning."""
    if own is None or apart is None:
        return own, []
    unknown = f"It cannot be checked whether a group is both in the data and in {spell('test')}."
    source = given if isinstance(given, str) or callable(given) else _column_with(cases, own)
    if source is None:
        return None, [f"{unknown} Give {spell('groups')} as a column's name or a function of one case."]
    try:
        return own + apart.values(source, "groups"), []
    except FoldrunnerError as error:
        return None, [f"{unknown} {error}"]


def _column_with(cases: Cases, values: list[Any]) -> str | None:
    """Returns the column from which a sequence was taken, as in `groups=table['patient']`."""
    texts = list(map(str, values))
    for name in cases.descriptive_columns:
        if isinstance(name, str) and list(map(str, cases.column(name))) == texts:
            return name
    return None


def audit_test(joined: Cases, division: Division, train: Indices, test: Indices, groups: list[Any] | None) -> Findings:
    """Compares the `test` cases with the `train` cases. Both count in `joined`, the data followed by the test cases."""
    labels = None if groups is None else Labels.as_split_by(groups)
    overlap = Overlap(joined, replace(division, sides=[(train, train[:0])], repeats=1), labels, None, test)
    leaks = list(overlap.test_cases())
    if leaks:
        return Findings(leaks, [])
    leaks, doubts = _same_keys(joined, train, test) if joined.rows is None else _same_rows(joined, train, test)
    if leaks:
        return Findings(leaks, [])
    return Findings([], [*doubts, *overlap.crossing_subjects(), *(two_spellings("groups", labels) if labels else ())])


def _same_rows(joined: Cases, train: Indices, test: Indices) -> Findings:
    """Finds test cases that are listed like a case in training."""
    identities = case_identities(joined)
    entries = [known or digest for known, digest in zip(identities, joined.each_digest(), strict=True)]
    trained = Counter(entries[index] for index in train)
    same = [index for index in test.tolist() if entries[index] in trained]
    if not same:
        return Findings([], [])
    example = joined.rows[same[0]]
    is_one_measurement = len(same) == 1 < len(test) and _is_measurement(example)
    chance = 1.0 if is_one_measurement else _chance_of(len(same), len(test), trained)
    if identities[same[0]] or chance < _NO_CHANCE:
        return Findings([_leak(len(same), len(test), example)], [])
    is_image = isinstance(example, np.ndarray) and example.size > _MOST_FEATURES
    if is_image or chance < _UNLIKELY:
        return Findings([], [_equal_values(len(same), len(test))])
    return Findings([], [])


def _same_keys(joined: Cases, train: Indices, test: Indices) -> Findings:
    """Finds test cases of a tensor or dataset that have the key of a case in training."""
    keys = _KeyFinder().keys(joined.data)
    trained = Counter(keys[index] for index in train)
    same = [index for index in test.tolist() if keys[index] in trained]
    if not same:
        if _can_be_compared(keys):
            return Findings([], [])
        return Findings([], [_unchecked("the datasets do not show which cases they hold")])
    key = keys[same[0]]
    if isinstance(key, _Hint):
        twins = {keys[index]: index for index in train.tolist()}
        samples = {same[0], same[len(same) // 2], same[-1]}
        if not all(_load_alike(joined.data, index, twins[keys[index]]) for index in samples):
            return Findings(
                [], [_unchecked(f"{len(same):,} test cases are listed as in training, but do not load alike")]
            )
        key = key.key
    if isinstance(key, (str, _Position)):
        return Findings([_leak(len(same), len(test), key if isinstance(key, str) else None)], [])
    is_one_of_many = len(same) == 1 < len(test)
    if not is_one_of_many and _chance_of(len(same), len(test), trained) < _NO_CHANCE:
        return Findings([_leak(len(same), len(test), None)], [])
    return Findings([], [_equal_values(len(same), len(test))])


def _chance_of(same: int, tests: int, trained: Counter[Any]) -> float:
    """Returns the probability that so many test cases equal a case in training by chance.

    A new case equals one in training about as often as the training cases equal each other.
    """
    from scipy.stats import binom

    with_a_twin = sum(count for count in trained.values() if count > 1)
    return float(binom.sf(same - 1, tests, with_a_twin / trained.total()))


def _load_alike(data: Any, one: int, other: int) -> bool:
    try:
        first, second = Cases([data[one], data[other]]).each_digest()
    except Exception:  # its files may be on the nodes only; a trial reports any other cause
        return False
    return first == second


def _can_be_compared(keys: Sequence[Hashable]) -> bool:
    """Tells whether the keys are of one kind, and any positions are in one dataset."""
    plain = (key.key if isinstance(key, _Hint) else key for key in keys)
    kinds = {key.dataset if isinstance(key, _Position) else type(key) for key in plain}
    return len(kinds) == 1 == len(set(map(type, keys)))


def _leak(same: int, tests: int, example: Any) -> str:
    such_as = "" if example is None else f", such as {quoted(example)}"
    return (
        f"{same:,} of {tests:,} test cases are also in training{such_as}. A score on the test cases would be inflated."
    )


def _equal_values(same: int, tests: int) -> str:
    return f"{same:,} of {tests:,} test cases have the values of a case in training. Make sure that this is chance."


def _unchecked(reason: str) -> str:
    return (
        f"It cannot be checked whether a case is both in the data and in {spell('test')}: {reason}. "
        "Pass lists of cases, or subsets of one dataset."
    )


def _is_measurement(row: Any) -> bool:
    if isinstance(row, Mapping):
        return not any(map(is_id_name, row))
    return hasattr(row, "__len__") and not isinstance(row, str)


@dataclass(frozen=True)
class _Position:
    """Identifies a case whose dataset shows neither its file nor its values."""

    dataset: int
    index: int


@dataclass(frozen=True)
class _Hint:
    """Wraps a key from something that the dataset holds but may not use, such as an index of patches."""

    key: Hashable


class _KeyFinder:
    """Gives each case a key without loading it: its file's path, a hash of its values, a `_Hint` or a `_Position`."""

    def __init__(self) -> None:
        self._known: dict[int, Sequence[Hashable]] = {}

    def keys(self, data: Any) -> Sequence[Hashable]:
        if id(data) not in self._known:
            # Set first, since a dataset may refer to itself.
            self._known[id(data)] = [_Position(id(data), index) for index in range(_length(data) or 0)]
            self._known[id(data)] = self._find(data) or self._known[id(data)]
        return self._known[id(data)]

    def _find(self, data: Any) -> Sequence[Hashable] | None:
        if isinstance(data, Joined) or is_instance(data, _TORCH, "ConcatDataset"):
            return [key for part in data.datasets for key in self.keys(part)]
        if isinstance(data, Subset) or is_instance(data, _TORCH, "Subset"):
            whole = self.keys(data.dataset)
            return [whole[index] for index in data.indices]
        if is_instance(data, _TORCH, "TensorDataset"):
            return self.keys(max(data.tensors, key=lambda tensor: tensor.numel()))  # not the classes or ids
        if _is_array(data):
            return [hash(_comparable(row).tobytes()) for row in data]
        if hasattr(data, "tocsr"):
            return [hash((row.indices.tobytes(), row.data.tobytes())) for row in data.tocsr().sorted_indices()]
        for keys in self._from_attributes(data):
            if len(set(keys)) == len(data):  # else they are classes, or a file that holds many cases
                return keys
        return None

    def _from_attributes(self, data: Any) -> Iterator[Sequence[Hashable]]:
        """Yields keys from each attribute that has an entry per case, the most reliable first."""
        attributes = list(getattr(data, "__dict__", {}).values())
        for value in list(attributes):
            if isinstance(value, (list, tuple, dict)) and len(value) <= _MOST_PARTS:
                attributes += value.values() if isinstance(value, dict) else value
        per_case = [value for value in (data, *attributes) if _length(value) == len(data)]
        yield from _listed_files(per_case, attributes)
        for value in per_case:
            if _is_array(value) and value.ndim > 1:  # one number per case may be its class
                yield list(map(_Hint, self.keys(value)))
            elif value is not data and is_instance(value, _TORCH, "Dataset"):
                yield self.keys(value)


def _listed_files(per_case: list[Any], attributes: list[Any]) -> Iterator[Sequence[Hashable]]:
    """Yields the paths of each column of texts that name files, by themselves or in a folder that the dataset holds."""
    folders = [value for value in attributes if isinstance(value, (str, os.PathLike)) and os.path.isdir(value)]
    columns = [column for value in per_case for column in _text_columns(value)]
    for exists in (os.path.isfile, os.path.isdir):
        for column in columns:
            firsts = {os.path.realpath(os.path.join(folder, column[0])): folder for folder in (*folders, os.curdir)}
            fitting = [folder for first, folder in firsts.items() if exists(first)]
            if fitting:
                paths = [os.path.realpath(os.path.join(fitting[0], name)) for name in column]
                yield paths if len(fitting) == 1 else list(map(_Hint, paths))


def _is_array(value: Any) -> bool:
    """Tells whether a value is an array of numbers in memory, which a memory map is not."""
    return is_instance(value, "torch", "Tensor") or (type(value) is np.ndarray and value.dtype.kind in "biuf")


def _comparable(row: Any) -> NDArray[np.float32]:
    """Converts a case to one precision, as a copy in another precision is the same case."""
    if is_instance(row, "torch", "Tensor"):
        row = row.detach().cpu().float()
    return np.asarray(row, np.float32)


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except Exception:  # any attribute may be asked, such as a closed file
        return None


def _text_columns(entries: Any) -> list[tuple[str, ...]]:
    """Returns the first text of every entry, the second of every entry, and so on."""
    if is_instance(entries, "pandas", "DataFrame"):
        entries = entries.select_dtypes(exclude=["number", "bool"])
    if hasattr(entries, "iloc"):
        entries = entries.to_numpy()
    if isinstance(entries, np.ndarray) and entries.dtype.kind in "OU":
        entries = entries.tolist()
    if not isinstance(entries, (list, tuple)):
        return []
    return list(zip(*(texts_in(entry, levels=2) for entry in entries), strict=False))
