"""Test cases: finds those that a list marks, joins those that come apart to the data, and checks both for leaks."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from foldrunner.data.audit import two_spellings
from foldrunner.data.case_codes import Labels
from foldrunner.data.cases import Cases
from foldrunner.data.datalists.paths import resolved_rows
from foldrunner.data.foldnames import marked_test_cases
from foldrunner.data.identity import fingerprints
from foldrunner.data.names import is_fold_name, is_id_name, quoted
from foldrunner.data.overlap import Overlap
from foldrunner.data.splits import Division, Indices, divide
from foldrunner.errors import DataError, listing, warn
from foldrunner.options.checks import is_instance
from foldrunner.options.spelling import spell
from foldrunner.worker.subsets import Joined, take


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


def audit_test(
    joined: Cases, division: Division, train: Indices, test: Indices, groups: list[Any] | None
) -> tuple[list[str], list[str]]:
    """The leaks from `train` into `test`, and what is only suspect."""
    labels = None if groups is None else Labels.as_split_by(groups)
    overlap = Overlap(joined, replace(division, sides=[(train, train[:0])], repeats=1), labels, None, None, test)
    leaks = list(overlap.test_cases()) or list(_same_cases(joined, train, test))
    if leaks:
        return leaks, []
    return [], [*overlap.crossing_subjects(), *(two_spellings("groups", labels) if labels else ())]


def _same_cases(joined: Cases, train: Indices, test: Indices) -> Iterator[str]:
    """Without a file, equal entries are one case only where the data itself has no two that are equal."""
    if joined.rows is None:
        yield from _same_entries(_keys(joined.data), train, test)
        return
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


def _same_entries(keys: list[Any], train: Indices, test: Indices) -> Iterator[str]:
    trained = {keys[index] for index in train}
    same = sum(keys[index] in trained for index in test)
    if same == len(test) or (same > 1 and len(trained) == len(train)):
        yield f"{same:,} of {len(test):,} test cases are also in training. A score on the test cases would be inflated."


def _keys(data: Any) -> list[Any]:
    """Equal for the same case, as far as that can be told without loading any."""
    if hasattr(data, "datasets"):
        return [key for part in data.datasets for key in _keys(part)]
    if hasattr(data, "dataset") and hasattr(data, "indices"):
        whole = _keys(data.dataset)
        return [whole[index] for index in data.indices]
    if is_instance(data, "torch.utils.data", "TensorDataset"):
        return list(zip(*map(_keys, data.tensors), strict=True))
    if is_instance(data, "torch", "Tensor"):
        rows = data.detach().cpu().reshape(len(data), -1)
        return [hash(row.double().numpy().tobytes()) for row in rows]
    if hasattr(data, "tocsr"):
        return [hash((row.indices.tobytes(), row.data.tobytes())) for row in data.tocsr().sorted_indices()]
    return [(id(data), index) for index in range(len(data))]


def _is_measurement(row: Any) -> bool:
    if isinstance(row, Mapping):
        return not any(map(is_id_name, row))
    return hasattr(row, "__len__") and not isinstance(row, str)
