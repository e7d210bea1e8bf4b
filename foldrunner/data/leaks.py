"""Finds what two sets of cases share: a case, a group, a file, an image's content or a subject.

Each finding stops a run, so each rests on something that the data states. Nothing is guessed from measurements.
"""

from __future__ import annotations

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from foldrunner.core.options.checks import spell
from foldrunner.core.options.matching import natural_order, simplified
from foldrunner.core.options.units import plural
from foldrunner.data.cases import Cases, Indices, Labels, is_missing
from foldrunner.data.equal_cases import files_of_dataset
from foldrunner.data.folds import as_fold
from foldrunner.data.image_copies import copied_images
from foldrunner.data.listed_files import Columns, case_identities, files_by_column, image_files, repeated_files
from foldrunner.data.names import is_lesion_name, is_patient_name, is_site_name, quoted, words

_NO_ID = {"-1", "-", "?", "n/a", "na", "none", "unknown", "anonymous", "anonymized", "anonymised"}
_FEW_PER_LESION = 4  # cases, in however small a table


class Leak(NamedTuple):
    """Says what two sides share. Only `examples` holds values of the data, so only the rest is stored."""

    shared: str  # as in "3 groups"
    examples: str
    remedy: str
    is_of_ids: bool = False  # of groups or subjects, which two hospitals may number alike


@dataclass(frozen=True)
class _Link:
    """Holds one reason why cases belong on one side: the cases with equal `labels`."""

    noun: str
    labels: Labels
    remedy: str
    qualifier: str = ""
    as_typed: list[Any] | None = None  # each case's value, where `labels` ignores how it is spelt


class LeakFinder:
    """Reads the cases once, so that any number of splits are quick to check.

    `overruled` are columns whose ids `groups` replaces, so that they identify no subject.
    """

    def __init__(
        self,
        cases: Cases,
        groups: list[Any] | None,
        group_column: Any,
        class_column: Any = None,
        overruled: Collection[Any] = (),
    ) -> None:
        self._cases = cases
        links = _links(cases, groups, group_column, [class_column, *overruled])
        self._links = [link for link in links if len(link.labels.values) < len(link.labels.codes)]

    def between(self, one: Indices, other: Indices) -> Leak | None:
        """Returns the first kind of thing that these two sets of cases share."""
        same = other[np.isin(other, one)]
        if same.size:
            return Leak(plural(same.size, "case"), self._cases.examples(same), "Put each case on one side")
        for link in self._links:
            shared = link.labels.shared(one, other)
            if shared.size:
                return self._leak(link, shared)
        return None

    def _leak(self, link: _Link, shared: Indices) -> Leak:
        holders = link.labels.holders(shared[:1])
        examples, remedy = link.labels.examples(shared), link.remedy
        if link.as_typed:
            typed = link.as_typed
            examples = link.labels.examples(shared, lambda code: typed[int(np.argmax(link.labels.codes == code))])
            values = (typed[case] for case in holders)
            first, *others = dict.fromkeys(one if isinstance(one, str) else str(as_fold(one)) for one in values)
            if others:
                remedy = f"If {quoted(first)} and {quoted(others[0])} are one {link.noun}, spell them alike"
        places = self._cases.examples(holders)
        what = plural(shared.size, link.noun) + link.qualifier
        return Leak(what, f"{examples} (the first in {places})", remedy, is_of_ids=link.as_typed is not None)


def _links(cases: Cases, groups: list[Any] | None, group_column: Any, no_subjects: list[Any]) -> Iterator[_Link]:
    together = f"keep the entries together with {spell('groups')}"
    columns = _columns(cases)
    folder = os.path.abspath(cases.datalist.root if cases.datalist else os.curdir)
    identities = case_identities(cases)
    files = files_by_column(columns)
    images = image_files(files)
    if not cases.columns and cases.rows is None:  # in this order, as a large table's rows take seconds to make
        identities = files_of_dataset(cases.data) or identities
        images = {case: [file] for case, file in enumerate(identities) if file}

    if any(identities):
        yield _Link("case", Labels(identities), f"List each case once, {together}")
    if groups is not None:
        remedy = f"Keep each group on one side, as a number for {spell('cv')} does"
        yield _Link("group", Labels(_spellings(groups)), remedy, as_typed=groups)
    remedy = f"List each file once, give different files of one name their folders, {together}"
    yield _Link("file", repeated_files(columns, files, folder, group_column), remedy)
    yield _Link("image", copied_images(images, folder), f"Remove the copies, {together}", " with equal content")
    for name in _subject_columns(columns, groups is not None, no_subjects):
        ids = [None if text in _NO_ID else text for text in _spellings(columns[name])]
        noun = "lesion" if is_lesion_name(name) else "subject"
        remedy = f"Keep a {noun}'s cases together with {spell('groups', name, quoted)}, give each {noun} its own id"
        labels = Labels(ids if groups is None else _within_sites(ids, columns))
        yield _Link(noun, labels, remedy, f" of the column {quoted(name)}", columns[name])


def _columns(cases: Cases) -> Columns:
    """Returns the columns to compare. Cases without keys, such as paths or (fixed, moving) pairs, are one column."""
    if cases.columns:
        return _one_per_name({name: cases.column(name) for name in cases.descriptive_columns})
    rows = cases.rows
    if isinstance(rows, np.ndarray):
        rows = rows.tolist() if rows.dtype.kind in "OU" else None
    return {"": list(rows)} if isinstance(rows, (list, tuple)) else {}


def _one_per_name(columns: Columns) -> Columns:
    """Joins a column that two lists spell differently, as `patient_id` in the data and `Patient ID` in a test set."""
    joined, first_spelling = dict(columns), dict[str, Any]()
    for name, values in columns.items():
        first = first_spelling.setdefault(simplified(name), name)
        if first != name and all(is_missing(a) or is_missing(b) for a, b in zip(joined[first], values, strict=True)):
            joined[first] = [b if is_missing(a) else a for a, b in zip(joined[first], joined.pop(name), strict=True)]
    return joined


def _spellings(values: list[Any]) -> list[str | None]:
    """Returns texts that are equal for values that differ only in letter case, spaces or leading zeros."""
    texts = [None if is_missing(value) else str(as_fold(value)) for value in values]
    plain: dict[str | None, str | None] = {None: None}
    for text in set(texts):
        if text is not None:
            folded = "".join(unicodedata.normalize("NFKC", text).casefold().split())
            plain[text] = re.sub(r"^0+(?=\d+$)", "", folded)
    return [plain[text] for text in texts]


def _subject_columns(columns: Columns, has_groups: bool, no_subjects: list[Any]) -> list[Any]:
    """Returns the columns that identify a patient or subject. Failing those and `groups`, that identify a lesion."""
    subjects = [name for name in columns if name not in no_subjects and _holds_subjects(name, columns[name])]
    # A `case_id` that never repeats is no more than the row's own id.
    if has_groups or any("case" not in words(name) or _most_repeats(columns[name]) > 1 for name in subjects):
        return subjects
    # The lesion 1 of every scan is not one lesion.
    lesions = [name for name in columns if is_lesion_name(name)]
    return subjects + [
        name for name in lesions if _most_repeats(columns[name]) <= max(_FEW_PER_LESION, len(columns[name]) / 4)
    ]


def _holds_subjects(name: Any, values: list[Any]) -> bool:
    """Tells whether a column is one of ids. Without "id" in its name, `animal` may be a class and `patient` a flag."""
    if not is_patient_name(name):
        return False
    word = simplified(name)
    if re.search("(id|identifier|no|nr|num|number|mrn)$", word):
        return True
    texts = {str(as_fold(value)) for value in values if not is_missing(value)}
    if len(texts) <= 2:
        return False
    if word.startswith(("patient", "participant")):
        return True
    are_numbered = all(re.search(r"\d", text) for text in texts)
    return are_numbered and (word.startswith(("subj", "donor")) or not all(map(str.isdecimal, texts)))


def _most_repeats(values: list[Any]) -> int:
    return max(Counter(str(value) for value in values if not is_missing(value)).values(), default=0)


def _within_sites(ids: list[str | None], columns: Columns) -> list[Any]:
    """Pairs each id with its site, if every site has the first id and so numbers its subjects afresh."""
    for name in filter(is_site_name, columns):
        first = min(set(filter(None, ids)), key=natural_order, default=None)
        pairs = list(zip(map(str, columns[name]), ids, strict=True))
        if {site for site, subject in pairs if subject == first} == {site for site, _ in pairs}:
            return [None if subject is None else (site, subject) for site, subject in pairs]
    return ids
