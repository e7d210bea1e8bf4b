"""Finds the cases that a list marks as test, and keeps them out of the splits."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

import numpy as np

from foldrunner.core.options.spelling import spell
from foldrunner.core.trial.subsets import take
from foldrunner.data.cases import Cases
from foldrunner.data.datalists.model import resolved_rows
from foldrunner.data.foldnames import marked_test_cases
from foldrunner.data.names import is_fold_name, quoted
from foldrunner.data.splits import Division, Indices, divide
from foldrunner.errors import DataError


def marked_as_test(cases: Cases, cv: Any) -> Indices:
    is_marked = np.zeros(cases.count, bool)
    for _, marked in marked_test_cases(cases, cases.find_column(cv) if isinstance(cv, str) else None):
        is_marked |= marked
    return np.flatnonzero(is_marked)


def listed_as_test(cases: Cases) -> Cases | None:
    """Those in a JSON file's list of test cases."""
    if cases.datalist is None:
        return None
    rows = cases.datalist.listed_test_rows
    if not rows:
        return None
    listed = replace(cases.datalist, rows=rows, place="test case {}".format, splits=[], test_rows=[])
    test = Cases(resolved_rows(listed))
    test.datalist = listed
    return test


def divide_around_tests(
    cases: Cases, cv: Any, groups: list[Any] | None, classes: list[Any] | None, repeats: int, seed: int, configs: int
) -> Division:
    """As `divide`, with the cases that are marked as test in no split. They keep their place in the data."""
    marked = marked_as_test(cases, cv)
    rest = np.setdiff1d(np.arange(cases.count), marked)
    if not marked.size:
        return divide(cases, cv, groups, classes, repeats, seed, configs)
    if not rest.size:
        raise DataError("Every case is marked as test, so there is nothing to train on.")
    if _lists_cases(cases, cv):
        division = divide(cases, cv, groups, classes, repeats, seed, configs)
        if any(np.isin(val, marked).any() for _, val in division.sides):
            raise _validated(division.source)
        return replace(division, sides=[(train[np.isin(train, rest)], val) for train, val in division.sides])

    others = _cases_at(cases, rest.tolist())
    for column in cases.columns:
        gives_folds = column == cases.find_column(cv) if isinstance(cv, str) else cv is None and is_fold_name(column)
        if gives_folds and len(set(map(str, others.column(column)))) == 1:
            raise _validated(f"the column {quoted(column)}")
    division = divide(others, cv, values_at(groups, rest), values_at(classes, rest), repeats, seed, configs)
    return replace(division, sides=[(rest[train], rest[val]) for train, val in division.sides])


def classes_around_tests(cases: Cases, cv: Any, stratify: Any) -> list[Any]:
    """Cases that are marked as test need no class, as they are in no split. They get that of the first other one."""
    rest = np.setdiff1d(np.arange(cases.count), marked_as_test(cases, cv)).tolist()
    if len(rest) in (0, cases.count) or not (isinstance(stratify, str) or callable(stratify)):
        return cases.values(stratify, "stratify")
    known = dict(zip(rest, _cases_at(cases, rest).values(stratify, "stratify"), strict=True))
    return [known.get(index, known[rest[0]]) for index in range(cases.count)]


def values_at(values: list[Any] | None, indices: Indices) -> list[Any] | None:
    return None if values is None else [values[index] for index in indices]


def _lists_cases(cases: Cases, cv: Any) -> bool:
    """Whether the splits name cases of the whole data, as pairs of indices and a splits file do."""
    if cv is None:
        return bool(cases.datalist and (cases.datalist.splits or cases.datalist.splits_file))
    if isinstance(cv, str):
        return cases.find_column(cv) is None
    return isinstance(cv, os.PathLike) or hasattr(cv, "__iter__") or hasattr(cv, "test_fold")  # PredefinedSplit


def _validated(source: str) -> DataError:
    return DataError(
        f"{spell('test', True)} cannot hold the test cases out, as they are the validation set of {source}. "
        f"Pass a number as {spell('cv')} to draw folds from the other cases."
    )


def _cases_at(cases: Cases, indices: list[int]) -> Cases:
    part = Cases(take(cases.data if cases.datalist or hasattr(cases.data, "shape") else cases.rows, indices))
    if cases.datalist:
        place = cases.datalist.place
        rows = take(cases.datalist.rows, indices)
        part.datalist = replace(cases.datalist, rows=rows, place=lambda index: place(indices[index]), splits=[])
    return part
