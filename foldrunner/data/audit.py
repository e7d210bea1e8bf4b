"""The audit of a run's splits: leakage, what is likely a mistake, and the balance of the folds.

A case or a declared group on both sides inflates the scores, and is an error. What is only suspect gets a warning.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foldrunner.core.options.spelling import spell
from foldrunner.core.options.units import plural
from foldrunner.data.case_codes import Labels
from foldrunner.data.cases import Cases
from foldrunner.data.datalists.model import absent_images, likely_root, root_advice
from foldrunner.data.identity import fingerprints
from foldrunner.data.names import quoted
from foldrunner.data.overlap import Overlap
from foldrunner.data.splits import Division, is_measure
from foldrunner.errors import DataError

# The audit is stored with the run, so each part of it has a limit.
_MOST_MESSAGES = 20
_MOST_BALANCE_ROWS = 1000
_MOST_CLASSES = 20


def audit_splits(
    cases: Cases,
    division: Division,
    group_values: list[Any] | None,
    group_column: Any,
    class_values: list[Any] | None,
    class_column: Any,
    allow_leakage: bool,
) -> tuple[dict[str, Any], bool]:
    """The audit, and whether it found the sides of every split apart."""
    prints = fingerprints(cases)
    groups = None if group_values is None else Labels.as_split_by(group_values)
    classes = None
    if class_values is not None and not any(is_measure(value) or isinstance(value, list) for value in class_values):
        classes = Labels.as_split_by(class_values)

    leaks = []
    for leak, remedy in find_leaks(cases, division, prints, groups):
        if not allow_leakage:
            raise DataError(f"{leak} That inflates the scores. {remedy}, or pass {spell('allow_leakage', True)}.")
        leaks.append(leak)
    overlap = Overlap(cases, division, groups, group_column, class_column)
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


def find_leaks(
    cases: Cases, division: Division, prints: list[str | None], groups: Labels | None
) -> Iterator[tuple[str, str]]:
    """At most one per split, with its remedy."""
    known = [value for value in prints if value is not None]
    twins = Labels(prints) if len(set(known)) < len(known) else None
    for name, train, val in division.named_sides():
        if (shared := val[np.isin(val, train)]).size:
            noun, remedy, examples = "case", "Put each case on one side", cases.some(shared)
            if prints[shared[0]] is not None:
                examples += f" (the first is {quoted(prints[shared[0]])})"
        elif twins and (shared := twins.shared(train, val)).size:
            noun, remedy = "case", f"List each case once, keep its entries together with {spell('groups')}"
            entries = cases.some(np.flatnonzero(twins.codes == shared[0]))
            examples = f"{twins.examples(shared)} (the first is listed as {entries})"
        elif groups and (shared := groups.shared(train, val)).size:
            noun, remedy = "group", f"Keep each group in one fold, as a number for {spell('cv')} does"
            entries = cases.some(np.flatnonzero(groups.codes == shared[0]))
            examples = f"{groups.examples(shared)} (the first has {entries})"
        else:
            continue
        both = "on both the training and the validation side"
        yield f"{name.capitalize()} has {plural(shared.size, noun)} {both}: {examples}.", remedy


def _images_elsewhere(cases: Cases) -> Iterator[str]:
    """Files that are nowhere nearby are no sign of a mistake: the task may add a folder, or run on another host."""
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
            f"{cases.some(others)}."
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
    spellings: dict[str, str] = {}
    for value in labels.values:
        if isinstance(value, str):
            text = "".join(unicodedata.normalize("NFKC", value).casefold().split()).rstrip(".")
            first = spellings.setdefault(re.sub(r"^0+(?=\d+$)", "", text), value)  # 007 is 7
            if first != value:
                yield f"{quoted(first)} and {quoted(value)} count as two {noun}. If they are one, spell them alike."
                return


def _balance(division: Division, groups: Labels | None, classes: Labels | None) -> list[dict[str, Any]]:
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
