"""Finds leaks from the training cases into the test cases."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from foldrunner.data.audit import two_spellings
from foldrunner.data.case_codes import Labels
from foldrunner.data.cases import Cases
from foldrunner.data.identity import fingerprints
from foldrunner.data.names import is_id_name, quoted
from foldrunner.data.overlap import Overlap
from foldrunner.data.splits import Division, Indices
from foldrunner.options.checks import is_instance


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
