"""Compares configs of several runs, once it has shown that they validated the same cases on the same splits.

A paired test across runs with other splits would pair scores that have nothing in common, and still give a p-value.
"""

from __future__ import annotations

import reprlib
from collections.abc import Mapping

from foldrunner.core.options.safe_text import printable
from foldrunner.core.options.units import plural
from foldrunner.core.store.case_table import read_case_table
from foldrunner.core.store.records import SplitInfo, split_digests
from foldrunner.errors import ArgumentError, DataError, listing, warn
from foldrunner.results.caveats import caveats
from foldrunner.results.comparison import COLUMNS, Contender, contenders, paired_rows
from foldrunner.results.tables import Table
from foldrunner.results.view import RunView


def runs_table(views: Mapping[str, RunView], metric: str) -> Table:
    """Warns of whatever bears on it."""
    (first_name, first), *others = views.items()
    doubts: list[str] = []
    for name, view in others:
        difference = _case_difference(first, view, doubts) or _split_difference(first, view)
        if difference:
            raise DataError(
                printable(f"{first_name!r} and {name!r} cannot be paired: {difference}.\n")
                + "Give both the same data, cv, groups, stratify and seed, or the same splits file as cv."
            )
    everyone: list[Contender] = []
    for name, view in views.items():
        try:
            everyone += contenders(view, metric, name)
        except ArgumentError as error:
            raise ArgumentError(f"In {name!r}: {error}") from None
        doubts += [f"In {name!r}: {message}" for message in (*view.manifest.audit.get("leaks", ()), *caveats(view))]
    without_data = [repr(name) for name, view in views.items() if view.manifest.data is None]
    if without_data:
        doubts.append(
            f"Runs without data are paired by the number of the fold: {listing(without_data)}. "
            "The test holds only if their tasks split the same cases alike."
        )
    for message in dict.fromkeys(doubts):
        warn(printable(message))
    return Table([*COLUMNS, "a_run", "b_run"], paired_rows(everyone, metric))


def _case_difference(one: RunView, other: RunView, doubts: list[str]) -> str | None:
    a, b = one.manifest.data, other.manifest.data
    if a is None or b is None or a.digest == b.digest:
        return None
    if a.count != b.count:
        return f"one has {plural(a.count, 'case')}, and the other {b.count:,}"
    ours, theirs = read_case_table(one.folder).columns, read_case_table(other.folder).columns
    has_digests = bool(a.case_digests and b.case_digests)  # of the cases as listed, so without any transform
    if has_digests and a.case_digests == b.case_digests:
        return None
    digests = split_digests(a.case_digests), split_digests(b.case_digests)
    if has_digests and sorted(digests[0]) == sorted(digests[1]):
        return "they have the same cases in another order"
    shared = [name for name in ours if name in theirs]
    for index in range(a.count):
        for name in shared:
            if ours[name][index] != theirs[name][index]:
                values = " in one, and ".join(reprlib.repr(side[name][index]) for side in (ours, theirs))
                return f"case {index} is the first that differs: its {name!r} is {values} in the other"
    if shared and ours.keys() != theirs.keys():
        return f"only one has the columns {listing(map(repr, sorted(ours.keys() ^ theirs.keys())))}"
    if has_digests:
        index = next(at for at in range(a.count) if digests[0][at] != digests[1][at])
        return f"case {index} is the first that differs"
    if not shared:
        doubts.append(
            "The runs' data differ in their cases or only in their transforms, which cannot be told apart here. "
            "They have as many cases and the same splits, and are taken to be the same cases."
        )
    return None


def _shape(splits: Mapping[str, SplitInfo]) -> str:
    repeats, folds = {split.repeat for split in splits.values()}, {split.fold for split in splits.values()}
    return f"{plural(len(repeats), 'repeat')} of {plural(len(folds), 'fold')}"


def _split_difference(one: RunView, other: RunView) -> str | None:
    ours, theirs = one.splits, other.splits
    if ours.keys() != theirs.keys():
        if _shape(ours) == _shape(theirs):
            return f"only one has the splits {listing(sorted(ours.keys() ^ theirs.keys()))}"
        return f"one has {_shape(ours)}, and the other {_shape(theirs)}"
    for name, split in ours.items():
        if None in (split.digest, theirs[name].digest) or split.digest == theirs[name].digest:
            continue
        a, b = one.folder.indices(split), other.folder.indices(theirs[name])
        for side, verb in (("val", "validates"), ("train", "trains on")):
            differing = sorted(set(a[side]) ^ set(b[side]))
            if differing:
                cases = f"{plural(len(differing), 'case')} ({listing(differing, 5)})"
                return f"in fold {split.fold} of repeat {split.repeat}, only one {verb} {cases}"
    return None
