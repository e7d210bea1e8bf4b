"""The audit of a run's splits: leakage, what is likely a mistake, and the balance of the folds."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from foldrunner.errors import DataError, listing
from foldrunner.plan.cases import Cases, is_missing
from foldrunner.plan.datalists.decathlon import SIDES
from foldrunner.plan.identity import fingerprint, fingerprints
from foldrunner.plan.names import is_patient_name, is_side_name, quoted, simplified
from foldrunner.plan.splits import Division, Indices, group_labels, is_measure
from foldrunner.spelling import spell
from foldrunner.units import plural

# The audit is stored with the run, so each part of it has a limit.
_MOST_MESSAGES = 20
_MOST_BALANCE_ROWS = 1000
_MOST_CLASSES = 20
_EXAMPLES = 3


class _Labels:
    """A value per case, as a number. A case without one is equal to no other."""

    def __init__(self, values: Iterable[Any]) -> None:
        numbers: dict[Any, int] = {}
        keys = ((index,) if value is None else value for index, value in enumerate(values))
        self.codes = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
        self.values = list(numbers)

    def counts(self, side: Indices) -> Indices:
        return np.bincount(self.codes[side], minlength=len(self.values))

    def shared(self, train: Indices, val: Indices) -> Indices:
        return np.flatnonzero((self.counts(train) > 0) & (self.counts(val) > 0))

    def examples(self, codes: Iterable[Any]) -> str:
        return listing((quoted(self.values[code]) for code in codes), _EXAMPLES)


def audit_splits(
    cases: Cases,
    division: Division,
    group_values: list[Any] | None,
    group_column: Any,
    class_values: list[Any] | None,
    allow_leakage: bool,
) -> dict[str, Any]:
    prints = fingerprints(cases)
    groups = None if group_values is None else _Labels(group_labels(group_values).tolist())
    classes = None
    if class_values is not None and not any(is_measure(value) or isinstance(value, list) for value in class_values):
        classes = _Labels(group_labels(class_values).tolist())

    leaks = []
    for leak, remedy in _leaks(cases, division, prints, groups):
        if not allow_leakage:
            raise DataError(f"{leak} That inflates the scores. {remedy}, or pass {spell('allow_leakage', True)}.")
        leaks.append(leak)
    warnings = [
        *(f"{spell('allow_leakage')} lets a leak through, so the scores are inflated. {leak}" for leak in leaks[:1]),
        *(cases.datalist.warnings if cases.datalist else []),
        *division.warnings,
        *_never_validated(cases, division),
        *(_missing_classes(division, classes) if classes else []),
        *_test_cases_in_training(cases, prints, group_column),
        *_marked_test_cases(cases, division),
        *_crossing_patients(cases, division, group_column),
        *(_two_spellings("groups", groups) if groups else []),
        *(_two_spellings("classes", classes) if classes else []),
    ]
    return {"warnings": _bounded(warnings), "leaks": _bounded(leaks), "balance": _balance(division, groups, classes)}


def _bounded(messages: list[str]) -> list[str]:
    rest = len(messages) - _MOST_MESSAGES
    return messages if rest <= 0 else [*messages[:_MOST_MESSAGES], f"There are {rest:,} more."]


def _named_sides(division: Division) -> Iterator[tuple[str, Indices, Indices]]:
    for split, (train, val) in zip(division.splits, division.sides, strict=True):
        yield f"fold {split.fold}" + (f" of repeat {split.repeat}" if division.repeats > 1 else ""), train, val


def _some_cases(cases: Cases, indices: Indices) -> str:
    place = cases.datalist.place if cases.datalist else "case {}".format
    rest = f", and {len(indices) - _EXAMPLES:,} more" if len(indices) > _EXAMPLES else ""
    return ", ".join(place(index) for index in indices[:_EXAMPLES]) + rest


def _leaks(
    cases: Cases, division: Division, prints: list[str | None], groups: _Labels | None
) -> Iterator[tuple[str, str]]:
    """At most one per split, with its remedy."""
    known = [value for value in prints if value is not None]
    twins = _Labels(prints) if len(set(known)) < len(known) else None
    for name, train, val in _named_sides(division):
        if (shared := val[np.isin(val, train)]).size:
            noun, remedy, examples = "case", "Put each case on one side", _some_cases(cases, shared)
            if prints[shared[0]] is not None:
                examples += f" (the first is {quoted(prints[shared[0]])})"
        elif twins and (shared := twins.shared(train, val)).size:
            noun, remedy = "case", "List each case once, keep its entries together with groups"
            entries = _some_cases(cases, np.flatnonzero(twins.codes == shared[0]))
            examples = f"{twins.examples(shared)} (the first is listed as {entries})"
        elif groups and (shared := groups.shared(train, val)).size:
            noun, remedy = "group", "Keep each group in one fold, as a number for cv does"
            entries = _some_cases(cases, np.flatnonzero(groups.codes == shared[0]))
            examples = f"{groups.examples(shared)} (the first has {entries})"
        else:
            continue
        both = "on both the training and the validation side"
        yield f"{name.capitalize()} has {plural(shared.size, noun)} {both}: {examples}.", remedy


def _never_validated(cases: Cases, division: Division) -> Iterator[str]:
    if division.is_holdout:
        return
    validated = np.zeros(cases.count, bool)
    for _, val in division.sides:
        validated[val] = True
    if (others := np.flatnonzero(~validated)).size:
        yield (
            f"{others.size:,} of {cases.count:,} cases are never validated, so no score covers them: "
            f"{_some_cases(cases, others)}."
        )


def _missing_classes(division: Division, classes: _Labels) -> Iterator[str]:
    for position, side in enumerate(("training", "validation")):
        lacking = (
            (name, absent)
            for name, *sides in _named_sides(division)
            if (absent := np.flatnonzero(classes.counts(sides[position]) == 0)).size
        )
        if first := next(lacking, None):
            more = sum(1 for _ in lacking)
            yield (
                f"A class is missing from the {side} side of {first[0]}: {classes.examples(first[1])}. "
                + (f"One is also missing in {plural(more, 'other fold')}. " if more else "")
                + "Use fewer folds, or merge rare classes."
            )


def _test_cases_in_training(cases: Cases, prints: list[str | None], group_column: Any) -> Iterator[str]:
    if not (cases.datalist and (tests := cases.datalist.test_rows)):
        return
    harm = "A score on the test cases would be inflated."
    known = set(prints) - {None}
    if both := [value for value in map(fingerprint, tests) if value in known]:
        examples = listing(map(quoted, both), _EXAMPLES)
        yield f"{len(both):,} of {len(tests):,} test cases are also in training: {examples}. {harm}"
        return
    for name in cases.columns:
        if name == group_column or is_patient_name(name):
            in_tests = {str(row[name]) for row in tests if not is_missing(row.get(name))}
            if shared := sorted(in_tests.intersection(map(str, cases.column(name)))):
                examples = listing(map(quoted, shared), _EXAMPLES)
                yield f"Test cases share their {quoted(name)} with cases in training: {examples}. {harm}"


def _marked_test_cases(cases: Cases, division: Division) -> Iterator[str]:
    for column in filter(is_side_name, cases.columns):
        marked = np.array([SIDES.get(simplified(str(value))) == "test" for value in cases.column(column)])
        trained = np.zeros(cases.count, bool)
        for train, _ in division.sides:
            trained[train] = True
        if (both := np.flatnonzero(marked & trained)).size:
            yield (
                f"The column {quoted(column)} marks test cases that are also in training: {_some_cases(cases, both)}. "
                "Take them out of the data."
            )


def _crossing_patients(cases: Cases, division: Division, group_column: Any) -> Iterator[str]:
    for column in cases.columns:
        if column == group_column or not is_patient_name(column):
            continue
        patients = _Labels(None if is_missing(value) else str(value) for value in cases.column(column))
        for name, train, val in _named_sides(division):
            # A case that is on both sides itself is a leak, and is reported as one.
            if (shared := patients.shared(train, val[~np.isin(val, train)])).size:
                yield (
                    f"The column {quoted(column)} looks like a patient id, and {name} has {patients.examples(shared)} "
                    f"on both sides. To keep a patient's cases together, pass {spell('groups', column, quoted)}."
                )
                break


def _two_spellings(noun: str, labels: _Labels) -> Iterator[str]:
    spellings: dict[str, str] = {}
    for value in labels.values:
        if isinstance(value, str):
            text = "".join(unicodedata.normalize("NFKC", value).casefold().split()).rstrip(".")
            if (first := spellings.setdefault(re.sub(r"^0+(?=\d+$)", "", text), value)) != value:
                yield f"{quoted(first)} and {quoted(value)} count as two {noun}. If they are one, spell them alike."
                return


def _balance(division: Division, groups: _Labels | None, classes: _Labels | None) -> list[dict[str, Any]]:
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
