"""Audits a run's splits for leakage and likely mistakes, and counts the balance of the folds.

A case or a declared group on both sides inflates the scores, and is an error. A shared file, or a column that is named
as a subject's id, gets a warning: whether such entries depend on each other is for the user to say.
"""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foldrunner.core.options.checks import spell
from foldrunner.core.options.units import plural
from foldrunner.data.cases import Cases, Indices, Labels, is_missing
from foldrunner.data.datalists.model import absent_images, likely_root, root_advice
from foldrunner.data.folds import as_fold, marked_test_cases
from foldrunner.data.listed_files import case_identities, repeated_files
from foldrunner.data.names import is_lesion_name, is_patient_name, quoted, words
from foldrunner.data.splits import Division, Split, is_measure
from foldrunner.errors import DataError

# The audit is stored with the run, so each part of it has a limit.
_MOST_MESSAGES = 20
_MOST_BALANCE_ROWS = 1000
_MOST_CLASSES = 20

_TEST_HARM = "A score on the test cases would be inflated."


def audit_splits(
    cases: Cases,
    division: Division,
    group_values: list[Any] | None,
    group_column: Any,
    class_values: list[Any] | None,
    allow_leakage: bool,
) -> tuple[dict[str, Any], bool]:
    """Returns the audit as the run stores it, and whether the sides of every split share nothing."""
    identities = case_identities(cases)
    groups = None if group_values is None else Labels.as_split_by(group_values)
    classes = None
    if class_values is not None and not any(is_measure(value) or isinstance(value, list) for value in class_values):
        classes = Labels.as_split_by(class_values)

    leaks = []
    for leak, remedy in _find_leaks(cases, division, identities, groups):
        if not allow_leakage:
            raise DataError(f"{leak} That inflates the scores. {remedy}, or pass {spell('allow_leakage', True)}.")
        leaks.append(leak)
    overlap = Overlap(cases, division, groups, group_column)
    shared_files = [] if leaks else list(overlap.crossing_files())
    warnings = []
    if leaks:
        warnings.append(f"{spell('allow_leakage')} lets a leak through, so the scores are inflated. {leaks[0]}")
    warnings += shared_files
    warnings += cases.warnings
    warnings += _images_elsewhere(cases)
    warnings += division.warnings
    warnings += _never_validated(cases, division, overlap.is_marked_test)
    if classes:
        warnings += _missing_classes(division, classes)
    warnings += overlap.test_cases()
    warnings += overlap.crossing_subjects()
    if groups:
        warnings += two_spellings("groups", groups)
    if classes:
        warnings += two_spellings("classes", classes)
    audit = {"warnings": _bounded(warnings), "leaks": _bounded(leaks), "balance": _balance(division, groups, classes)}
    return audit, not (leaks or shared_files)


def _bounded(messages: list[str]) -> list[str]:
    rest = len(messages) - _MOST_MESSAGES
    return messages if rest <= 0 else [*messages[:_MOST_MESSAGES], f"There are {rest:,} more."]


def _find_leaks(
    cases: Cases, division: Division, identities: list[str | None], groups: Labels | None
) -> Iterator[tuple[str, str]]:
    """Yields at most one leak per split, with its remedy."""
    known = [value for value in identities if value is not None]
    twins = Labels(identities) if len(set(known)) < len(known) else None
    for name, train, val in division.named_sides():
        if (shared := val[np.isin(val, train)]).size:
            noun, remedy, examples = "case", "Put each case on one side", cases.examples(shared)
            if identities[shared[0]] is not None:
                examples += f" (the first is {quoted(identities[shared[0]])})"
        elif twins and (shared := twins.shared(train, val)).size:
            noun, remedy = "case", f"List each case once, keep its entries together with {spell('groups')}"
            entries = cases.examples(np.flatnonzero(twins.codes == shared[0]))
            examples = f"{twins.examples(shared)} (the first is listed as {entries})"
        elif groups and (shared := groups.shared(train, val)).size:
            noun, remedy = "group", f"Keep each group in one fold, as a number for {spell('cv')} does"
            entries = cases.examples(np.flatnonzero(groups.codes == shared[0]))
            examples = f"{groups.examples(shared)} (the first has {entries})"
        else:
            continue
        both = "on both the training and the validation side"
        yield f"{name.capitalize()} has {plural(shared.size, noun)} {both}: {examples}.", remedy


def inner_leaks(
    cases: Cases, division: Division, nested: Sequence[tuple[Split, list[Split]]], groups: list[Any] | None
) -> Iterator[str]:
    """Yields at most one leak for each entry of `nested`, which is an outer split with its inner splits."""
    identities = case_identities(cases)
    labels = None if groups is None else Labels.as_split_by(groups)
    for outer, inner in nested:
        for leak, _ in _find_leaks(cases, _as_division(inner, division), identities, labels):
            yield f"Among the inner splits of {outer.describe()}: {leak}"
            break


def inner_warnings(cases: Cases, division: Division, outer: Split, inner: list[Split]) -> list[str]:
    """Warns of subjects that the data's own folds keep together, but inner splits without `groups` do not."""
    overlap = Overlap(cases, _as_division(inner, division), None, None, held_out=np.zeros(0, np.int64))
    return [f"Among the inner splits of {outer.describe()}: {doubt}" for doubt in overlap.crossing_subjects()]


def _as_division(inner: list[Split], outer: Division) -> Division:
    sides = [(split.train, split.val) for split in inner if split.train is not None and split.val is not None]
    return replace(outer, sides=sides, repeats=1)


class Overlap:
    """Finds the files and subjects that two sides of a split share, or training and test cases.

    Indices count through the data, and then through the test cases that a JSON list keeps apart.
    """

    def __init__(
        self,
        cases: Cases,
        division: Division,
        groups: Labels | None,
        group_column: Any,
        held_out: Indices | None = None,
    ) -> None:
        """Takes `held_out` as the test cases if it is given, and otherwise those that the data marks."""
        self._cases, self._division, self._groups = cases, division, groups
        self._group_column = group_column
        test_rows = cases.datalist.test_rows if cases.datalist and held_out is None else []
        self._columns = _columns(cases)
        for name in dict.fromkeys(key for row in test_rows for key in row):
            self._columns.setdefault(name, [None] * cases.count)
        for name, values in self._columns.items():
            values += [row.get(name) for row in test_rows]

        self._trained, validated = np.zeros((2, cases.count), bool)
        for train, val in division.sides:
            self._trained[train] = validated[val] = True
        self.is_marked_test = np.zeros(cases.count, bool)
        self._marks = []
        if held_out is None:
            self._marks = list(marked_test_cases(cases, division.column))
        else:
            self.is_marked_test[held_out] = True
        for _, marked in self._marks:
            self.is_marked_test |= marked
        is_used = self._trained | validated
        self._used = np.flatnonzero(is_used)
        self._tests = np.r_[np.flatnonzero(self.is_marked_test & ~is_used), cases.count + np.arange(len(test_rows))]

        folder = cases.datalist.root if cases.datalist else os.curdir
        self._files = repeated_files(self._columns, os.path.abspath(folder), group_column)

    def crossing_files(self) -> Iterator[str]:
        """Warns of the first split that has a file on both sides."""
        crossing = self._first_crossing(self._files)
        if crossing:
            name, shared = crossing
            holders = self._files.holders(shared[:1])
            yield (
                f"{name.capitalize()} has {plural(shared.size, 'file')} on both the training and the validation side: "
                f"{self._files.examples(shared)} (the first is listed in "
                f"{self._cases.examples(holders[holders < self._cases.count])}). That inflates the scores. "
                f"List each case once, or keep the cases that share a file together with {spell('groups')}."
            )

    def test_cases(self) -> Iterator[str]:
        """Warns of test cases that are in training, or share a file or a group with a case in training."""
        for column, marked in self._marks:
            both = np.flatnonzero(marked & self._trained)
            if both.size:
                yield (
                    f"The column {quoted(column)} marks test cases that are also in training: "
                    f"{self._cases.examples(both)}. Take them out of the data."
                )
        shared = self._files.shared(self._used, self._tests)
        if shared.size:
            count = np.isin(self._tests, self._files.holders(shared)).sum()
            examples = self._files.examples(shared)
            yield f"{count:,} of {self._tests.size:,} test cases are also in training: {examples}. {_TEST_HARM}"
        if self._groups and self._group_column is None:  # groups from a column are checked as subjects
            shared = self._groups.shared(self._used, self._tests[self._tests < self._cases.count])
            if shared.size:
                examples = self._groups.examples(shared)
                yield f"Test cases share their group with cases in training: {examples}. {_TEST_HARM}"

    def crossing_subjects(self) -> Iterator[str]:
        """Warns of a subject that is on both sides of a split, or both in training and among the test cases."""
        # A test case that is in training itself is reported as that.
        tests = np.setdiff1d(self._tests, self._files.holders(self._files.shared(self._used, self._tests)))
        for column in self._subject_columns():
            subjects = Labels(None if is_missing(value) else str(as_fold(value)) for value in self._columns[column])
            if column != self._group_column and (crossing := self._first_crossing(subjects)):
                split, shared = crossing
                noun = "lesion" if is_lesion_name(column) else "patient"
                yield (
                    f"The column {quoted(column)} looks like a {noun} id, and {split} has {subjects.examples(shared)} "
                    f"on both sides. To keep a {noun}'s cases together, pass {spell('groups', column, quoted)}."
                )
            shared = subjects.shared(self._used, tests)
            if shared.size:
                yield (
                    f"Test cases share their {quoted(column)} with cases in training: {subjects.examples(shared)}. "
                    f"{_TEST_HARM}"
                )

    def _subject_columns(self) -> list[Any]:
        """Returns the column of `groups`, and the columns whose names say that they identify a subject."""
        named = [name for name in self._columns if name == self._group_column or is_patient_name(name)]
        # Lesions are often numbered within each patient. A `case_id` may be no more than the row's own id.
        if self._groups or any("case" not in words(name) for name in named):
            return named
        return named + [name for name in self._columns if is_lesion_name(name)]

    def _first_crossing(self, labels: Labels) -> tuple[str, Indices] | None:
        if len(labels.values) == len(labels.codes):  # no value repeats
            return None
        for name, train, val in self._division.named_sides():
            # A case that is on both sides itself is a leak, and is reported as one.
            shared = labels.shared(train, val[~np.isin(val, train)])
            if shared.size:
                return name, shared
        return None


def _columns(cases: Cases) -> dict[Any, list[Any]]:
    """Returns the columns to compare. Cases without keys, such as paths or (fixed, moving) pairs, are one column."""
    if cases.columns:
        return {name: cases.column(name) for name in cases.descriptive_columns}
    rows = cases.rows
    if isinstance(rows, np.ndarray):
        rows = rows.tolist() if rows.dtype.kind in "OU" else None
    return {"": list(rows)} if isinstance(rows, (list, tuple)) else {}


def _images_elsewhere(cases: Cases) -> Iterator[str]:
    """Warns of images that are in another folder than the list says.

    Files that are nowhere nearby are no sign of a mistake: the task may add a folder, or run on another host.
    """
    if cases.datalist and (images := absent_images(cases.datalist)):
        root = likely_root(cases.datalist, images)
        if root or cases.datalist.data_root:
            yield root_advice(cases.datalist, images[0], root)


def _never_validated(cases: Cases, division: Division, is_marked_test: NDArray[np.bool_]) -> Iterator[str]:
    if division.is_holdout:
        return
    validated = is_marked_test.copy()
    for _, val in division.sides:
        validated[val] = True
    others = np.flatnonzero(~validated)
    if others.size:
        yield (
            f"{others.size:,} of {cases.count:,} cases are never validated, so no score covers them: "
            f"{cases.examples(others)}."
        )


def _missing_classes(division: Division, classes: Labels) -> Iterator[str]:
    for position, side in enumerate(("training", "validation")):
        finding, others = "", 0
        for name, *sides in division.named_sides():
            absent = np.flatnonzero(classes.counts(sides[position]) == 0)
            if absent.size and finding:
                others += 1
            elif absent.size:
                finding = f"A class is missing from the {side} side of {name}: {classes.examples(absent)}."
        if others:
            finding += f" One is also missing in {plural(others, 'other fold')}."
        if finding:
            yield f"{finding} Use fewer folds, or merge rare classes."


def two_spellings(noun: str, labels: Labels) -> Iterator[str]:
    """Warns of the first value that differs from another only in case, spaces or leading zeros."""
    spellings: dict[str, str] = {}
    for value in labels.values:
        if isinstance(value, str):
            text = "".join(unicodedata.normalize("NFKC", value).casefold().split()).rstrip(".")
            first = spellings.setdefault(re.sub(r"^0+(?=\d+$)", "", text), value)  # 007 is 7
            if first != value:
                yield f"{quoted(first)} and {quoted(value)} count as two {noun}. If they are one, spell them alike."
                return


def _balance(division: Division, groups: Labels | None, classes: Labels | None) -> list[dict[str, Any]]:
    """Counts the cases, groups and classes of each split."""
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
