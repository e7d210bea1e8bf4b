"""Audits a run's splits and test cases for leaks, and counts the balance of the folds.

A leak is an error. With `allow_leakage` it is recorded instead, in a sentence that names no case or patient, since the
record travels with the report.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from foldrunner.core.options.checks import spell
from foldrunner.core.options.units import plural
from foldrunner.data.cases import Cases, Indices, Labels
from foldrunner.data.equal_cases import equal_test_cases
from foldrunner.data.held_out import followed_by, is_of_one_kind, listed_as_test, marked_as_test
from foldrunner.data.leaks import Leak, LeakFinder
from foldrunner.data.splits import Division, Split, is_measure
from foldrunner.errors import DataError, FoldrunnerError

# The audit is stored with the run, so each part of it has a limit.
_MOST_LEAKS = 20
_MOST_BALANCE_ROWS = 1000
_MOST_CLASSES = 20

_BOTH_SIDES = "on both the training and the validation side"
_TAKE_OUT = "Take these cases out of one side"


def audit_splits(cases: Cases, division: Division, finder: LeakFinder, groups: Any, allow_leakage: bool) -> list[str]:
    """Refuses a leak within a split, or into the test cases that the data marks or lists. Returns those allowed."""
    leaks = []
    trained, validated = np.zeros((2, cases.count), bool)
    for name, train, val in division.named_sides():
        trained[train] = validated[val] = True
        if leak := finder.between(train, val):
            leaks.append(_record(f"{name.capitalize()} has {leak.shared} {_BOTH_SIDES}", leak, allow_leakage))

    marked = marked_as_test(cases, division.column)
    used = np.setdiff1d(np.flatnonzero(trained | validated), marked)
    in_training, unused = marked[trained[marked]], marked[~validated[marked]]
    if in_training.size:
        leak = Leak(plural(in_training.size, "case"), cases.examples(in_training), "Leave them out of the splits")
        leaks.append(_record(f"The splits train on {leak.shared} that the data marks as test", leak, allow_leakage))
    elif unused.size and (leak := finder.between(used, unused)):
        leaks.append(_record_of_test(leak, "the cases that are marked as test", allow_leakage))
    if listed := listed_as_test(cases):
        leaks += audit_test_set(cases, listed, groups, allow_leakage, train=used)
    return leaks


def audit_inner_splits(
    finder: LeakFinder, nested: Sequence[tuple[Split, list[Split]]], allow_leakage: bool
) -> list[str]:
    """Refuses the first leak in `nested`, which has each outer split with its inner splits."""
    for outer, inner in nested:
        for split in inner:
            assert split.train is not None and split.val is not None
            if leak := finder.between(split.train, split.val):
                place = f"Among the inner splits of {outer.describe()}, fold {split.inner_fold}"
                return [_record(f"{place} has {leak.shared} {_BOTH_SIDES}", leak, allow_leakage)]
    return []


def audit_test_set(
    cases: Cases,
    test: Cases,
    groups: Any,
    allow_leakage: bool,
    name: str = "the test cases",
    *,
    train: Indices | None = None,
    of_both: list[Any] | None = None,
    overruled: Collection[Any] = (),
    for_ids: str = _TAKE_OUT,
) -> list[str]:
    """Refuses a leak from a run's data into other cases, or returns it if it is allowed.

    Args:
        groups: A column's name, a function of one case, or a value for each of the data's cases.
        name: What the message calls the other cases.
        train: The data's cases that are trained on. Default: all that are not marked as test.
        of_both: The groups of the data and then of the other cases, in place of those from `groups`.
        overruled: The columns of ids that these replace.
        for_ids: The remedy for shared groups or subjects.
    """
    joined = _joined(cases, test)
    if joined is None:
        return []

    def name_of(index: int) -> str:
        return cases.name_of(index) if index < cases.count else f"{test.name_of(index - cases.count)} of {name}"

    joined.name_of = name_of
    if train is None:
        train = np.setdiff1d(np.arange(cases.count), marked_as_test(cases, None))
    held_out = np.arange(cases.count, joined.count)
    source = groups
    if not (groups is None or isinstance(groups, str) or callable(groups)):
        source = cases.column_with(cases.values(groups, "groups"))
    column = joined.find_column(source) if isinstance(source, str) else None
    finder = LeakFinder(joined, of_both or _groups_of_both(cases, test, source), column, overruled=overruled)
    leak = finder.between(train, held_out)
    if leak is None and (equal := equal_test_cases(joined, train, held_out)).size:
        leak = Leak(plural(equal.size, "case"), joined.examples(equal), _TAKE_OUT)
    return [_record_of_test(leak, name, allow_leakage, for_ids)] if leak else []


def _joined(cases: Cases, test: Cases) -> Cases | None:
    """Returns the data followed by the test cases, or `None` if the two have no form in common."""
    if is_of_one_kind(cases.data, test.data):
        with contextlib.suppress(DataError):  # arrays of two shapes
            return followed_by(cases, test)
        return None
    if cases.rows is None or test.rows is None:
        return None
    return Cases([*cases.resolved_rows, *test.resolved_rows])


def _groups_of_both(cases: Cases, test: Cases, source: Any) -> list[Any] | None:
    """Returns the groups of the data and then of the test cases, or `None` if the test cases do not state theirs."""
    if source is None:
        return None
    if isinstance(source, str) and (column := test.find_column(source)) is not None:
        return cases.values(source, "groups") + test.column(column)  # which may have gaps
    try:
        of_test = test.values(source, "groups")
    except FoldrunnerError:
        return None
    return cases.values(source, "groups") + of_test


def _record_of_test(leak: Leak, name: str, allow_leakage: bool, for_ids: str = _TAKE_OUT) -> str:
    leak = leak._replace(remedy=for_ids if leak.is_of_ids else _TAKE_OUT)
    return _record(f"The training cases and {name} share {leak.shared}", leak, allow_leakage)


def _record(finding: str, leak: Leak, allow_leakage: bool) -> str:
    """Raises for a leak, unless it is allowed. Then it returns the sentence to store."""
    if not allow_leakage:
        way_on = f"{leak.remedy}, or pass {spell('allow_leakage', True)}"
        raise DataError(f"{finding}: {leak.examples}. That inflates the scores. {way_on}.")
    return f"{finding}."


def stored_audit(leaks: list[str], balance: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the audit as the run stores it."""
    warnings = [f"{spell('allow_leakage')} lets a leak through, so the scores are inflated. {one}" for one in leaks[:1]]
    if len(leaks) > _MOST_LEAKS:
        leaks = [*leaks[:_MOST_LEAKS], f"There are {len(leaks) - _MOST_LEAKS:,} more."]
    return {"warnings": warnings, "leaks": leaks, "balance": balance}


def balance_of(
    division: Division, group_values: list[Any] | None, class_values: list[Any] | None
) -> list[dict[str, Any]]:
    """Counts the cases, groups and classes of each split."""
    groups = None if group_values is None else Labels.as_split_by(group_values)
    classes = None
    if class_values is not None and not any(is_measure(value) or isinstance(value, list) for value in class_values):
        classes = Labels.as_split_by(class_values)
    shown: dict[str, int] = {}
    if classes:
        commonest = np.argsort(-np.bincount(classes.codes), kind="stable")[:_MOST_CLASSES].tolist()
        for code in sorted(commonest, key=classes.values.__getitem__):
            shown[str(classes.values[code])[:200]] = code
    rows = []
    for split, (train, val) in zip(division.splits[:_MOST_BALANCE_ROWS], division.sides, strict=False):
        counts = classes.counts(val).tolist() if classes else []
        rows.append(
            {
                "repeat": split.repeat,
                "fold": split.fold,
                "train": len(train),
                "val": len(val),
                "train_groups": int(np.count_nonzero(groups.counts(train))) if groups else None,
                "val_groups": int(np.count_nonzero(groups.counts(val))) if groups else None,
                "val_classes": {name: counts[code] for name, code in shown.items()},
            }
        )
    return rows
