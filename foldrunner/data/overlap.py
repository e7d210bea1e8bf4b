"""What cases on two sides have in common although nobody declared it: a file, or what seems to be a subject.

These are warnings. Whether two entries that share a file or a value depend on each other is for the user to say.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from foldrunner.core.options.spelling import spell
from foldrunner.core.options.units import plural
from foldrunner.data.case_codes import Labels
from foldrunner.data.casefiles import repeated_files
from foldrunner.data.cases import Cases, is_missing
from foldrunner.data.foldnames import as_fold, marked_test_cases
from foldrunner.data.names import is_id_name, is_patient_name, quoted
from foldrunner.data.splits import Division, Indices
from foldrunner.data.subjects import only_target, subject_ids, subjects_in_paths, trait_columns

_TEST_HARM = "A score on the test cases would be inflated."


class Overlap:
    """Cases count as in the data, followed by the test cases that a JSON list keeps apart."""

    def __init__(
        self,
        cases: Cases,
        division: Division,
        groups: Labels | None,
        group_column: Any,
        class_column: Any,
        held_out: Indices | None = None,
    ) -> None:
        """`held_out` are the test cases, where these are known and need not be looked for."""
        self._cases, self._division, self._groups = cases, division, groups
        self._group_column, self._class_column = group_column, class_column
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
        self._traits = trait_columns(self._columns.values())
        self._only_target = only_target(cases.columns, self._columns)

    def crossing_files(self) -> Iterator[str]:
        crossing = self._first_crossing(self._files)
        if crossing:
            name, shared = crossing
            holders = self._files.holders(shared[:1])
            yield (
                f"{name.capitalize()} has {plural(shared.size, 'file')} on both the training and the validation side: "
                f"{self._files.examples(shared)} (the first is listed in "
                f"{self._cases.some(holders[holders < self._cases.count])}). That inflates the scores. "
                f"List each case once, or keep the cases that share a file together with {spell('groups')}."
            )

    def test_cases(self) -> Iterator[str]:
        for column, marked in self._marks:
            both = np.flatnonzero(marked & self._trained)
            if both.size:
                yield (
                    f"The column {quoted(column)} marks test cases that are also in training: "
                    f"{self._cases.some(both)}. Take them out of the data."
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
        if not self._cases.columns:
            return
        has_named_one = False
        for column in sorted(self._columns, key=lambda name: (not is_patient_name(name), not is_id_name(name))):
            is_declared = column == self._group_column or is_patient_name(column)
            if has_named_one and not is_declared:  # other columns are likely to follow that one
                continue
            for message in self._crossings_of(column, is_declared):
                has_named_one = True
                yield message

    def _crossings_of(self, column: Any, is_declared: bool) -> Iterator[str]:
        values = self._columns[column]
        finding = f"The column {quoted(column)} looks like a patient id"
        remedy = f"To keep a patient's cases together, pass {spell('groups', column, quoted)}."
        ids: list[Any] | None
        if is_declared:
            ids = [None if is_missing(value) else str(as_fold(value)) for value in values]
        elif ids := subjects_in_paths(values):
            finding = f"The paths in {quoted(column)} seem to name patients"
            remedy = f"To keep a patient's cases together, put that name in a column, and pass it as {spell('groups')}."
        elif column not in (self._class_column, self._division.column):
            groups = self._groups.codes.tolist() if self._groups else None
            ids = subject_ids(column, values, groups, self._traits, is_only_target=column == self._only_target)
            finding = f"The column {quoted(column)} behaves like a subject's id, with a few cases per value"
            remedy = f"If those cases belong together, pass {spell('groups', column, quoted)}."
        if not ids:
            return
        subjects = Labels(ids)
        if column != self._group_column and (crossing := self._first_crossing(subjects)):
            split, shared = crossing
            yield f"{finding}, and {split} has {subjects.examples(shared)} on both sides. {remedy}"
        # A test case that is in training itself is reported as that.
        tests = np.setdiff1d(self._tests, self._files.holders(self._files.shared(self._used, self._tests)))
        shared = subjects.shared(self._used, tests)
        if shared.size:
            yield (
                f"Test cases share their {quoted(column)} with cases in training: {subjects.examples(shared)}. "
                f"{_TEST_HARM}"
            )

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
    """Cases without keys, such as paths or (fixed, moving) pairs, are one column without a name."""
    if cases.columns:
        return {name: cases.column(name) for name in cases.telling_columns}
    rows = cases.rows
    if isinstance(rows, np.ndarray):
        rows = rows.tolist() if rows.dtype.kind in "OU" else None
    return {"": list(rows)} if isinstance(rows, (list, tuple)) else {}
