"""Joins test cases that come apart to the data, in the same kind of container."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

import numpy as np

from foldrunner.core.options.checks import is_instance
from foldrunner.core.options.spelling import spell
from foldrunner.core.trial.subsets import Joined
from foldrunner.data.cases import Cases
from foldrunner.data.names import quoted
from foldrunner.errors import DataError, listing, warn


def followed_by(cases: Cases, test: Cases) -> Cases:
    joined = Cases(_concatenated(cases.data, test.data))
    if cases.datalist:
        # With their paths resolved, since two lists may start at different folders.
        def place(index: int) -> str:
            return cases.place(index) if index < cases.count else test.place(index - cases.count)

        joined.datalist = replace(cases.datalist, rows=joined.data, place=place, splits=[], test_rows=[])
    elif joined.rows is None and cases.rows is not None and test.rows is not None:
        joined.rows = [*cases.rows, *test.rows]
    return joined


def _concatenated(data: Any, test: Any) -> Any:
    if _kind(data) != _kind(test):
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
    """The refit must train on columns like those of the other trials."""
    pandas = sys.modules["pandas"]
    joined = pandas.concat([data, test])
    if not hasattr(data, "columns"):
        return joined
    differing = data.columns.symmetric_difference(test.columns, sort=False)
    if len(differing):
        warn(
            f"Only one of the data and {spell('test')} has {listing(map(quoted, differing))}. The refit gets NaN there."
        )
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
