"""Reads the external sets of a call, and refuses one that has cases, files or patients of the run's own data."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from foldrunner.core.options.checks import spell
from foldrunner.core.store import mapped
from foldrunner.core.store.case_table import CaseTable, read_case_table
from foldrunner.core.system.project import project_root
from foldrunner.data.audit import audit_test_set, stored_audit
from foldrunner.data.cases import Cases, Indices
from foldrunner.data.plain_columns import case_table
from foldrunner.data.splits import Division
from foldrunner.errors import ArgumentError, DataError, FoldrunnerError, warn
from foldrunner.results.view import RunView
from foldrunner.session.same_run import with_paths_moved
from foldrunner.session.this_call import root_of

# A name is also a folder's, on any system.
_NAME = re.compile(r'(?![. ])[^/\\:*?"<>|]{1,60}(?<![. ])')
_NO_DIVISION = Division([], 1, "an external set")


@dataclass(frozen=True)
class AuditedSet:
    name: str
    cases: Cases
    table: CaseTable
    audit: dict[str, Any]


def check_names(sets: object, stored: list[str]) -> None:
    """Refuses anything but a mapping whose names can be folders beside those of the `stored` sets."""
    if not isinstance(sets, Mapping) or not sets:
        raise ArgumentError("sets must map one or more names to cases, as in {'Oslo': 'oslo.csv'}.")
    spellings = {name.casefold(): name for name in stored}
    for name in sets:
        if not (isinstance(name, str) and name.isprintable() and _NAME.fullmatch(name)):
            raise ArgumentError(
                f"{name!r} cannot be the name of a set. Give a text of up to 60 characters, none of them among "
                '/ \\ : * ? " < > |, with no dot or space at either end.'
            )
        other = spellings.setdefault(name.casefold(), name)
        if other != name:
            raise ArgumentError(
                f"The sets {other!r} and {name!r} differ only in case. Spell them alike, or rename one."
            )


def audited_sets(view: RunView, sets: Mapping[str, Any], groups: Any, allow_leakage: bool) -> list[AuditedSet]:
    """Reads each set, and compares it with the cases that any split of the run has."""
    if isinstance(groups, Mapping) and groups.keys() != sets.keys():
        raise ArgumentError(f"{spell('groups')} must have the names of the sets as its keys: {list(sets)}.")
    table = read_case_table(view.folder)
    own, used = _stored_cases(view, table, allow_leakage), _used_cases(view)
    audited = []
    for name, data in sets.items():
        source = groups[name] if isinstance(groups, Mapping) else groups
        if source is None:
            source = table.group_column
        try:
            cases = Cases(data)
            values = None if source is None else cases.values(source, "groups")
        except FoldrunnerError as error:
            raise type(error)(f"The set {name!r} cannot be used. {error}") from None
        leaks = []
        if own:
            for_ids = (
                f"If the set only numbers its patients alike, pass {spell('groups')} that tell them apart: a "
                f"function that joins a case's site and id, or {{{name!r}: its ids with a prefix}}. "
                "Otherwise take these cases out of one side"
            )
            for of_both, overruled in _groups_to_compare(own, table.group_column, source, values):
                leaks += audit_test_set(
                    own,
                    cases,
                    table.group_column,
                    allow_leakage,
                    f"the set {name!r}",
                    train=used,
                    of_both=of_both,
                    overruled=overruled,
                    for_ids=for_ids,
                )
        audit = stored_audit(leaks[:1], [])
        if own is None:
            audit["warnings"].append(f"Without the run's data, the set {name!r} cannot be checked for leaks.")
        if values is None and table.groups is not None:
            audit["warnings"].append(
                f"The run has groups, but names no column for them, so the intervals of the set {name!r} take each "
                f"case as independent. Pass {spell('groups')} to test() too."
            )
        for message in audit["warnings"]:
            warn(message)
        column = cases.find_column(source) if isinstance(source, str) else None
        audited.append(AuditedSet(name, cases, case_table(cases, _NO_DIVISION, values, column, None), audit))
    return audited


def _groups_to_compare(
    own: Cases, column: str | None, source: Any, values: list[Any] | None
) -> Iterator[tuple[list[Any] | None, list[Any]]]:
    """Yields the groups of the run's cases and then of the set's, each time with the columns of ids that they replace.

    A function or a list replaces the ids in the run's `column`. Another column is compared in addition, since it may
    be finer, as that of a patient's studies is.
    """
    if values is None or isinstance(source, str):
        yield None, []
    if values is None or (isinstance(source, str) and source == column):
        return
    of_the_run, replaced = None, [column]
    if callable(source) or isinstance(source, str):
        with contextlib.suppress(DataError):  # it need not fit the run's data
            of_the_run, replaced = own.values(source, "groups"), own.columns if callable(source) else [column]
    if of_the_run is None and column is not None:
        of_the_run = own.values(column, "groups")
    yield (None, []) if of_the_run is None else (of_the_run + values, replaced)


def _used_cases(view: RunView) -> Indices:
    used: set[int] = set()
    for split in view.manifest.splits if view.manifest.data else ():
        sides = view.folder.indices(split)
        used.update(sides["train"], sides["val"])
    return np.array(sorted(used), np.int64)


def _stored_cases(view: RunView, table: CaseTable, allow_leakage: bool) -> Cases | None:
    """Returns the run's data, or its plain columns if this process cannot load the whole."""
    if view.manifest.data is None:
        return None
    try:
        data = mapped.load(view.folder.payload_file(view.manifest.data.payload))
    except Exception as error:  # unpickling runs the user's code, and may need a class of the script that trained
        data = [dict(zip(table.columns, row, strict=True)) for row in zip(*table.columns.values(), strict=True)]
        if not data and allow_leakage:
            return None
        if not data:
            raise DataError(
                f"The run's data cannot be loaded here to audit the sets ({type(error).__name__}: {error}). "
                f"Test from the script that trained it, or pass {spell('allow_leakage', True)}."
            ) from None
    project = root_of(view.manifest.task)
    if not os.path.exists(project):  # it has moved, and its files with it
        data = with_paths_moved(data, project, project_root(os.getcwd()))
    return Cases(data)
