"""Refuses a call whose seed, data or splits are not the folder's, and says how they differ.

A run may grow by further repeats, and its data by further columns.
"""

from __future__ import annotations

import copy
import functools
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from foldrunner.core.options.checks import is_instance, spell
from foldrunner.core.options.units import plural
from foldrunner.core.store.case_table import read_case_table
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import FORMAT, DataInfo, Manifest, SplitInfo, split_digests
from foldrunner.core.trial.trial import take
from foldrunner.data.cases import Cases
from foldrunner.data.plain_columns import plain_column
from foldrunner.data.split_file import is_reordered
from foldrunner.errors import FolderError, listing


def refuse_other_identity(
    folder: RunFolder, old: Manifest, new: Manifest, cases: Cases | None, move: Callable[[Manifest], tuple[str, str]]
) -> None:
    """Refuses a call whose seed, data or splits differ from the folder's.

    `move` gives the project's folder then and now. Cases whose paths have moved with it are the same.
    """
    differences, way_on = [], ""
    if old.seed != new.seed:
        differences.append(f"seed: was {old.seed}, is {new.seed}")
    is_other = (old.data and old.data.digest) != (new.data and new.data.digest)
    if is_other and old.data and cases:
        is_other = not (_has_only_moved(old.data, cases, *move(old)) or _has_only_gained_columns(folder, old, cases))
    if is_other:
        differences.append(f"data: {_data_difference(old.data, new.data, cases)}")
        if old.data and cases and old.data.count == cases.count and not is_reordered(folder, old.data, cases):
            if columns := _changed_columns(folder, cases):
                differences.append(f"columns with other values: {listing(map(repr, columns))}")
            way_on = f" To keep these folds in the other folder, pass {spell('cv', str(folder.path))}."
    keeps_splits = old.splits == [split for split in new.splits if split.repeat <= old.splits[-1].repeat]
    if not differences and (inner := _inner_difference(old, new, keeps_splits)):
        differences.append(f"{spell('inner_cv')}: {inner}")
    if not differences and not keeps_splits:
        differences.append(f"splits: {_split_difference(old.splits, new.splits)}")
    if differences:
        raise FolderError(
            f"{folder.path} holds a run that this call cannot add to.\n  " + "\n  ".join(differences) + "\n"
            f"Pass another folder as {spell('out')}, or restore what changed.{way_on}"
        )


def with_paths_moved(value: Any, old: str, new: str) -> Any:
    """Returns a copy of cases in which the paths under the folder `old` are under `new`."""
    moved = functools.partial(with_paths_moved, old=old, new=new)
    if isinstance(value, (str, PurePath)) and str(value).startswith(old + os.sep):
        return type(value)(new + str(value).removeprefix(old))
    if type(value) is dict:
        return {key: moved(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(moved, value))
    if is_instance(value, "pandas", "DataFrame"):
        return value.apply(lambda column: column.map(moved) if column.dtype.kind == "O" else column)
    if is_instance(value, "monai.data", "Dataset") and hasattr(value, "data"):
        value = copy.copy(value)
        value.data = moved(value.data)
    return value


def _has_only_moved(old: DataInfo, cases: Cases, then: str, now: str) -> bool:
    if then == now or cases.datalist:
        return False
    return Cases(with_paths_moved(cases.data, now, then)).digests()[0] == old.digest


def _has_only_gained_columns(folder: RunFolder, old: Manifest, cases: Cases) -> bool:
    if old.data is None or old.format < FORMAT:  # an earlier release did not record which columns a trial had
        return False
    table = read_case_table(folder)
    known = {*table.columns, *table.left_out}
    added = {name for name in cases.columns if str(name) not in known}
    if not (known and added):
        return False
    if is_instance(cases.data, "pandas", "DataFrame"):
        before = cases.data.drop(columns=list(added))
    elif isinstance(cases.data, (list, tuple)) and all(isinstance(row, Mapping) for row in cases.rows):
        before = type(cases.data)({key: row[key] for key in row if key not in added} for row in cases.rows)
    else:
        return False
    return Cases(before).digests()[0] == old.data.digest


def _changed_columns(folder: RunFolder, cases: Cases) -> list[str]:
    stored = read_case_table(folder).columns
    shared = [name for name in cases.columns if str(name) in stored]
    return [str(name) for name in shared if plain_column(cases.column(name)) != stored[str(name)]]


def _data_difference(old: DataInfo | None, new: DataInfo | None, cases: Cases | None) -> str:
    if old is None or new is None or cases is None:
        return f"was {plural(old.count, 'case') if old else 'none'}, is {plural(new.count, 'case') if new else 'none'}"
    counts = f"was {plural(old.count, 'case')}, is {new.count:,}" if old.count != new.count else ""
    before, after = split_digests(old.case_digests), split_digests(new.case_digests)
    differing = [index for index, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]]
    if not differing:
        return counts or "as many cases, but other content, container or transforms"
    if sorted(before) == sorted(after):
        return "the same cases in another order (sort what glob() or listdir() gives)"
    case = take(cases.data, differing[:1])
    shown = case.to_dict("records")[0] if hasattr(case, "columns") else reprlib.repr(next(iter(case)))
    first = f"case {differing[0]} is the first that differs, and is now {str(shown)[:200]}"
    return f"{counts}; {first}" if counts else first


def _inner_difference(old: Manifest, new: Manifest, keeps_splits: bool) -> str | None:
    """A refit may come and go with its inner splits. Other outer splits are told of as such."""
    if bool(old.selection.inner) != bool(new.selection.inner):
        return "was given, is not" if old.selection.inner else "was not given"
    shared = {split.race for split in old.selection.inner} & {split.race for split in new.selection.inner}
    before, after = ([split for split in one.selection.inner if split.race in shared] for one in (old, new))
    if before == after or not keeps_splits:
        return None
    if len(before) != len(after):
        return f"was {len(before) // len(shared)} splits, is {len(after) // len(shared)}"
    return "its splits have other cases (a splitter that shuffles needs a fixed random_state)"


def _split_difference(old: Sequence[SplitInfo], new: Sequence[SplitInfo]) -> str:
    def shape(splits: Sequence[SplitInfo]) -> str:
        return f"{plural(splits[-1].repeat + 1, 'repeat')} of {plural(splits[-1].fold + 1, 'fold')}"

    if old[-1].fold != new[-1].fold or old[-1].repeat > new[-1].repeat or len(old) > len(new):
        return f"was {shape(old)}, is {shape(new)}"
    first = next(after for before, after in zip(old, new, strict=False) if before != after)
    return (
        f"fold {first.fold} of repeat {first.repeat} has other cases "
        "(check cv, groups and stratify; a splitter that shuffles needs a fixed random_state)"
    )
