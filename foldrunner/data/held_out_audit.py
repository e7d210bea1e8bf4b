"""Finds leaks from the training cases into the test cases."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from foldrunner.data.audit import two_spellings
from foldrunner.data.case_codes import Labels
from foldrunner.data.case_keys import Position, case_keys
from foldrunner.data.cases import Cases, is_sequence
from foldrunner.data.identity import fingerprints
from foldrunner.data.names import is_id_name, quoted
from foldrunner.data.overlap import Overlap
from foldrunner.data.splits import Division, Indices
from foldrunner.errors import DataError, FoldrunnerError
from foldrunner.options.spelling import spell
from foldrunner.worker.subsets import take


def groups_with_test(
    cases: Cases, apart: Cases | None, given: Any, own: list[Any] | None
) -> tuple[list[Any] | None, list[str]]:
    """The data's `own` groups and then those of the test cases `apart`, or `None` and why they are unknown."""
    if own is None:
        return None, []
    count = cases.count + (apart.count if apart else 0)
    if is_sequence(given) and len(given) not in (cases.count, count):
        raise DataError(
            f"{spell('groups')} has {len(given)} values, but the data has {cases.count} cases, "
            f"and {count} with {spell('test')}."
        )
    if apart is None:
        return own, []
    unknown = f"It cannot be checked whether a group is both in the data and in {spell('test')}."
    source = given
    if is_sequence(given) and len(given) == count:
        source = take(given, list(range(cases.count, count)))
    elif is_sequence(given):
        source = _column_with(cases, own)
        if source is None:
            return None, [f"{unknown} Add the test cases' groups to the end of {spell('groups')}."]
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


def audit_test(
    joined: Cases, division: Division, train: Indices, test: Indices, groups: list[Any] | None
) -> tuple[list[str], list[str]]:
    """The leaks from `train` into `test`, and what is only suspect."""
    labels = None if groups is None else Labels.as_split_by(groups)
    overlap = Overlap(joined, replace(division, sides=[(train, train[:0])], repeats=1), labels, None, None, test)
    keys = case_keys(joined.data) if joined.rows is None else None
    same = _same_rows(joined, train, test) if keys is None else _same_keys(keys, train, test)
    leaks = list(overlap.test_cases()) or list(same)
    if leaks:
        return leaks, []
    doubts = [*overlap.crossing_subjects(), *(two_spellings("groups", labels) if labels else ())]
    if keys and not _can_be_compared(keys):
        doubts.append(
            f"It cannot be checked whether a case is both in the data and in {spell('test')}, since the datasets "
            "hold neither a path nor an array for each case. Pass lists of cases, or subsets of one dataset."
        )
    return [], doubts


def _same_rows(joined: Cases, train: Indices, test: Indices) -> Iterator[str]:
    """Without a file, equal entries are one case only where the data itself has no two that are equal."""
    prints = fingerprints(joined)
    entries = [known or digest for known, digest in zip(prints, joined.each_digest(), strict=True)]
    trained = {entries[index] for index in train}
    same = [index for index in test.tolist() if entries[index] in trained]
    if not same:
        return
    if prints[same[0]] is None and len(same) < len(test):
        is_by_chance = len(same) == 1 and _is_measurement(joined.rows[same[0]])
        if is_by_chance or len(trained) < len(train):
            return
    yield (
        f"{len(same):,} of {len(test):,} test cases are also in training, such as {quoted(joined.rows[same[0]])}. "
        "A score on the test cases would be inflated."
    )


def _same_keys(keys: Sequence[Hashable], train: Indices, test: Indices) -> Iterator[str]:
    trained = {keys[index] for index in train}
    same = [keys[index] for index in test if keys[index] in trained]
    if not same:
        return
    is_certain = isinstance(same[0], (str, Position))  # equal values may be chance
    if is_certain or len(same) == len(test) or (len(same) > 1 and len(trained) == len(train)):
        example = f", such as {quoted(same[0])}" if isinstance(same[0], str) else ""
        yield (
            f"{len(same):,} of {len(test):,} test cases are also in training{example}. "
            "A score on the test cases would be inflated."
        )


def _can_be_compared(keys: Sequence[Hashable]) -> bool:
    """Keys must be of one kind, and positions in one dataset."""
    return len({key.dataset if isinstance(key, Position) else type(key) for key in keys}) == 1


def _is_measurement(row: Any) -> bool:
    if isinstance(row, Mapping):
        return not any(map(is_id_name, row))
    return hasattr(row, "__len__") and not isinstance(row, str)
