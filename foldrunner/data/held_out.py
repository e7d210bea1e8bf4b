"""Sets test cases aside: keeps those that a list marks out of the splits, and appends those given apart."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from foldrunner.core.options.checks import is_instance, spell
from foldrunner.core.trial.trial import Joined, take
from foldrunner.data.cases import Cases, Indices
from foldrunner.data.datalists.model import resolved_rows
from foldrunner.data.folds import marked_test_cases, own_fold_column, own_folds
from foldrunner.data.names import is_fold_name, is_side_name, quoted
from foldrunner.data.splits import Division, divide, values_at
from foldrunner.errors import DataError, listing


def marked_as_test(cases: Cases, cv: Any) -> Indices:
    """Returns the cases that the data marks as test."""
    if not cases.descriptive_columns:  # and no mask is made before the limits are checked
        return np.array([], np.intp)
    return np.flatnonzero(marked_test_cases(cases, cases.find_column(cv) if isinstance(cv, str) else None))


def listed_as_test(cases: Cases) -> Cases | None:
    """Returns the cases in a JSON file's list of test cases."""
    if cases.datalist is None or not cases.datalist.test_rows:
        return None
    rows = cases.datalist.test_rows
    listed = replace(cases.datalist, rows=rows, place="entry {}".format, splits=[], test_rows=[])
    test = Cases(resolved_rows(listed))
    test.datalist = listed
    return test


def divide_around_tests(
    cases: Cases, cv: Any, groups: list[Any] | None, classes: list[Any] | None, repeats: int, seed: int, configs: int
) -> Division:
    """Divides the data with the cases that are marked as test in no split. They keep their place in the data.

    Given splits that validate such cases stay as they are, as does a column that has only train and test.
    """
    marked = marked_as_test(cases, cv)
    if not marked.size:
        return divide(cases, cv, groups, classes, repeats, seed, configs)
    rest = np.setdiff1d(np.arange(cases.count), marked)
    if not rest.size:
        raise DataError("Every case is marked as test, so there is nothing to train on. Remove the column of marks.")
    others = _cases_at(cases, rest.tolist())
    column = cases.find_column(cv) if isinstance(cv, str) else None
    if cv is None:
        column = own_fold_column(cases)
    has_no_other_fold = column is not None and len(set(map(str, others.column(column)))) == 1
    if has_no_other_fold or _lists_cases(cases, cv):
        division = divide(cases, cv, groups, classes, repeats, seed, configs)
        if validates(division, marked):
            return division
        return replace(division, sides=[(train[np.isin(train, rest)], val) for train, val in division.sides])
    if cv is None and column is None:
        own_folds(cases)  # refuses a column of train and test, which the other cases alone do not show
    division = divide(others, cv, values_at(groups, rest), values_at(classes, rest), repeats, seed, configs)
    return replace(division, sides=[(rest[train], rest[val]) for train, val in division.sides])


def validates(division: Division, cases: Indices) -> bool:
    return any(np.isin(val, cases).any() for _, val in division.sides)


def classes_around_tests(cases: Cases, cv: Any, stratify: Any) -> list[Any]:
    """Returns each case's class. Test cases are in no split and need none, so they get that of the first other case."""
    rest = np.setdiff1d(np.arange(cases.count), marked_as_test(cases, cv)).tolist()
    if len(rest) in (0, cases.count) or not (isinstance(stratify, str) or callable(stratify)):
        return cases.values(stratify, "stratify")
    known = dict(zip(rest, _cases_at(cases, rest).values(stratify, "stratify"), strict=True))
    return [known.get(index, known[rest[0]]) for index in range(cases.count)]


def _lists_cases(cases: Cases, cv: Any) -> bool:
    """Tells whether the splits name cases of the whole data, as pairs of indices and a splits file do."""
    if cv is None:
        return bool(cases.datalist and (cases.datalist.splits or cases.datalist.splits_file))
    if isinstance(cv, str):
        return cases.find_column(cv) is None
    return isinstance(cv, os.PathLike) or hasattr(cv, "__iter__") or hasattr(cv, "test_fold")  # PredefinedSplit


def _cases_at(cases: Cases, indices: list[int]) -> Cases:
    part = Cases(take(cases.data if cases.datalist or hasattr(cases.data, "shape") else cases.rows, indices))
    if cases.datalist:
        place = cases.datalist.place
        rows = take(cases.datalist.rows, indices)
        part.datalist = replace(cases.datalist, rows=rows, place=lambda index: place(indices[index]), splits=[])
    return part


def followed_by(cases: Cases, test: Cases) -> Cases:
    """Appends the test cases to the data, in the same kind of container."""
    joined = Cases(_concatenated(cases.data, test.data))
    if cases.datalist:
        # With their paths resolved, since two lists may start at different folders.
        def place(index: int) -> str:
            return cases.place(index) if index < cases.count else test.place(index - cases.count)

        joined.datalist = replace(cases.datalist, rows=joined.data, place=place, splits=[], test_rows=[])
    elif joined.rows is None and cases.rows is not None and test.rows is not None:
        joined.rows = [*cases.rows, *test.rows]
    return joined


def is_of_one_kind(data: Any, test: Any) -> bool:
    return _kind(data) == _kind(test)


def refuse_other_columns(data: Any, test: Any) -> None:
    """Refuses two DataFrames with different columns, since stacking them would fill the gaps with NaN."""
    if not all(is_instance(one, "pandas", "DataFrame") for one in (data, test)):
        return
    lacking = [name for name in data.columns if name not in test and not (is_fold_name(name) or is_side_name(name))]
    differing = lacking + [name for name in test.columns if name not in data]
    if differing:
        raise DataError(
            f"Only one of the data and {spell('test')} has {listing(map(quoted, differing))}, so the refit would get "
            "NaN there. Give both the same columns, as test.reindex(columns=data.columns) does."
        )


def _concatenated(data: Any, test: Any) -> Any:
    if not is_of_one_kind(data, test):
        raise DataError(f"{spell('test')} must be given like the data, which is {_kind(data)}, not as {_kind(test)}.")
    if isinstance(data, (list, tuple, range)):
        return (*data, *test) if isinstance(data, tuple) else [*data, *test]
    if hasattr(data, "iloc"):
        return _stacked_tables(data, test)
    if hasattr(data, "shape") and hasattr(data, "dtype"):
        if data.shape[1:] != test.shape[1:]:
            raise DataError(f"A case of the data has the shape {data.shape[1:]}, and a test case {test.shape[1:]}.")
        if hasattr(data, "tocsr"):
            return sys.modules["scipy.sparse"].vstack([data, test], "csr")
        is_tensor = is_instance(data, "torch", "Tensor")
        return sys.modules["torch"].cat([data, test]) if is_tensor else np.concatenate([data, test])
    if is_instance(data, "torch.utils.data", "Dataset"):
        return sys.modules["torch.utils.data"].ConcatDataset([data, test])
    return Joined(data, test)


def _stacked_tables(data: Any, test: Any) -> Any:
    """Stacks two tables and keeps the data's categories, so that the refit trains on columns like the other trials'."""
    pandas = sys.modules["pandas"]
    joined = pandas.concat([data, test])
    if not hasattr(data, "columns"):
        return joined
    for name in data.select_dtypes("category"):
        known = data[name].cat.categories
        added = [value for value in joined[name].dropna().unique() if value not in known]
        joined[name] = pandas.Categorical(joined[name], [*known, *added], data[name].cat.ordered)
    return joined


def _kind(data: Any) -> str:
    if isinstance(data, (list, tuple, range)):
        return "a data list or a list"
    if hasattr(data, "iloc"):
        return "a DataFrame" if hasattr(data, "columns") else "a Series"
    if hasattr(data, "tocsr"):
        return "a sparse matrix"
    if is_instance(data, "torch", "Tensor"):
        return "a tensor"
    return "an array" if hasattr(data, "shape") and hasattr(data, "dtype") else "a dataset"
