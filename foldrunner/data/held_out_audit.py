"""Finds leaks from the training cases into the test cases."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from foldrunner.core.options.spelling import spell
from foldrunner.data.audit import two_spellings
from foldrunner.data.case_codes import Labels
from foldrunner.data.case_keys import Hint, Position, case_keys
from foldrunner.data.cases import Cases
from foldrunner.data.identity import fingerprints
from foldrunner.data.names import is_id_name, quoted
from foldrunner.data.overlap import Overlap
from foldrunner.data.splits import Division, Indices
from foldrunner.errors import FoldrunnerError

_Findings = tuple[list[str], list[str]]  # leaks, and what is only suspect
_UNLIKELY, _NO_CHANCE = 0.02, 0.001
_MOST_FEATURES = 100  # more numbers than this are rarely equal by chance


def groups_with_test(
    cases: Cases, apart: Cases | None, given: Any, own: list[Any] | None
) -> tuple[list[Any] | None, list[str]]:
    """The data's `own` groups and then those of the test cases `apart`, or `None` and why they are unknown."""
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
    """The column from which a sequence was taken, as in `groups=table["patient"]`."""
    texts = list(map(str, values))
    for name in cases.telling_columns:
        if isinstance(name, str) and list(map(str, cases.column(name))) == texts:
            return name
    return None


def audit_test(joined: Cases, division: Division, train: Indices, test: Indices, groups: list[Any] | None) -> _Findings:
    labels = None if groups is None else Labels.as_split_by(groups)
    overlap = Overlap(joined, replace(division, sides=[(train, train[:0])], repeats=1), labels, None, None, test)
    leaks = list(overlap.test_cases())
    if leaks:
        return leaks, []
    leaks, doubts = _same_keys(joined, train, test) if joined.rows is None else _same_rows(joined, train, test)
    if leaks:
        return leaks, []
    return [], [*doubts, *overlap.crossing_subjects(), *(two_spellings("groups", labels) if labels else ())]


def _same_rows(joined: Cases, train: Indices, test: Indices) -> _Findings:
    prints = fingerprints(joined)
    entries = [known or digest for known, digest in zip(prints, joined.each_digest(), strict=True)]
    trained = Counter(entries[index] for index in train)
    same = [index for index in test.tolist() if entries[index] in trained]
    if not same:
        return [], []
    example = joined.rows[same[0]]
    is_one_measurement = len(same) == 1 < len(test) and _is_measurement(example)
    chance = 1.0 if is_one_measurement else _chance_of(len(same), len(test), trained)
    if prints[same[0]] or chance < _NO_CHANCE:
        return [_leak(len(same), len(test), example)], []
    is_image = isinstance(example, np.ndarray) and example.size > _MOST_FEATURES
    if is_image or chance < _UNLIKELY:
        return [], [_equal_values(len(same), len(test))]
    return [], []


def _same_keys(joined: Cases, train: Indices, test: Indices) -> _Findings:
    keys = case_keys(joined.data)
    trained = Counter(keys[index] for index in train)
    same = [index for index in test.tolist() if keys[index] in trained]
    if not same:
        if _can_be_compared(keys):
            return [], []
        return [], [_unchecked("the datasets do not show which cases they hold")]
    key = keys[same[0]]
    if isinstance(key, Hint):
        twins = {keys[index]: index for index in train.tolist()}
        samples = {same[0], same[len(same) // 2], same[-1]}
        if not all(_load_alike(joined.data, index, twins[keys[index]]) for index in samples):
            return [], [_unchecked(f"{len(same):,} test cases are listed as in training, but do not load alike")]
        key = key.key
    if isinstance(key, (str, Position)):
        return [_leak(len(same), len(test), key if isinstance(key, str) else None)], []
    is_one_of_many = len(same) == 1 < len(test)
    if not is_one_of_many and _chance_of(len(same), len(test), trained) < _NO_CHANCE:
        return [_leak(len(same), len(test), None)], []
    return [], [_equal_values(len(same), len(test))]


def _chance_of(same: int, tests: int, trained: Counter[Any]) -> float:
    """Equal values may be two cases. A new case equals one in training about as often as those equal each other."""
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
    """Keys must be of one kind, and positions in one dataset."""
    plain = (key.key if isinstance(key, Hint) else key for key in keys)
    kinds = {key.dataset if isinstance(key, Position) else type(key) for key in plain}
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
