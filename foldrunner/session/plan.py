"""The plan: all that a run is, checked, before anything is written or started."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field
from typing import Any

from foldrunner.commands import command
from foldrunner.core.options.checks import limit_trials, spell
from foldrunner.core.options.run_options import Splitting
from foldrunner.core.run.configs import count_configs, make_configs
from foldrunner.core.store.case_table import CaseTable
from foldrunner.core.store.folder import content_name
from foldrunner.core.store.mapped import Chunks
from foldrunner.core.store.records import CodePart, Config, DataInfo, Selection
from foldrunner.data.audit import audit_splits, balance_of, stored_audit
from foldrunner.data.cases import Cases
from foldrunner.data.held_out import classes_around_tests, divide_around_tests
from foldrunner.data.leaks import LeakFinder
from foldrunner.data.plain_columns import case_table
from foldrunner.data.splits import Division, Split, splits_without_data
from foldrunner.errors import ArgumentError, warn
from foldrunner.session.tasks import PlannedTask, plan_prepare, plan_task
from foldrunner.shipping.packing import Packer
from foldrunner.shipping.syntax import short_hash


@dataclass(frozen=True)
class Plan:
    seed: int
    configs: list[Config]
    splits: list[Split]
    task: PlannedTask
    cases: Cases | None
    data: DataInfo | None
    allow_leakage: bool
    audit: dict[str, Any] = field(default_factory=dict)
    prepare: PlannedTask | None = None
    inputs: dict[str, bytes] = field(default_factory=dict)  # by trial id, for configs that have `inputs`
    splits_may_grow: bool = False  # as when a sweep names its folds one by one
    case_table: CaseTable | None = None
    only_folds: list[int] | None = None
    divided: SplitData | None = None
    selection: Selection = field(default_factory=Selection)
    further_splits: list[Split] = field(default_factory=list)  # the inner ones, and the refit's
    with_test: WithTest | None = None


@dataclass(frozen=True)
class WithTest:
    """The data followed by the test cases, as a refit and `prepare` see it."""

    cases: Cases
    payload: Chunks


@dataclass(frozen=True)
class SplitData:
    """The part of a plan that needs no task."""

    cases: Cases
    division: Division
    audit: dict[str, Any]
    leak_finder: LeakFinder
    table: CaseTable
    groups: list[Any] | None
    classes: list[Any] | None


def split_data(data: Any, splitting: Splitting, configs: int = 1) -> SplitData:
    """Divides the data and audits the splits."""
    cases, groups, stratify = Cases(data), splitting.groups, splitting.stratify
    group_values = None if groups is None else cases.values(groups, "groups")
    classes = None if stratify is None else classes_around_tests(cases, splitting.cv, stratify)
    division = divide_around_tests(
        cases, splitting.cv, group_values, classes, splitting.repeats, splitting.seed, configs
    )
    group_column = cases.find_column(groups) if isinstance(groups, str) else None
    class_column = cases.find_column(stratify) if isinstance(stratify, str) else None
    finder = LeakFinder(cases, group_values, group_column, class_column)
    leaks = audit_splits(cases, division, finder, groups, splitting.allow_leakage)
    audit = stored_audit(leaks, balance_of(division, group_values, classes))
    named = {"groups": group_column, "stratify": class_column, "cv": division.column}
    audit |= {"source": division.source, "columns": {key: str(name) for key, name in named.items() if name is not None}}
    if group_column is None and group_values is not None:
        group_column = cases.column_with(group_values)
    table = case_table(cases, division, group_values, group_column, class_column)
    return SplitData(cases, division, audit, finder, table, group_values, classes)


def make_plan(
    task: Any,
    data: Any,
    splitting: Splitting,
    *,
    params: Any = None,
    prepare: Any = None,
    packer: Packer | None = None,
    inner_folds: int = 1,
) -> Plan:
    if inspect.isfunction(data) and not callable(task):
        raise ArgumentError("The task comes first, and then the data, as in run_folds(train, 'cases.csv').")
    config_count = count_configs(params)

    made, cases, table = None, None, None
    audit: dict[str, Any] = stored_audit([], [])
    if data is None:
        if splitting.groups is not None or splitting.stratify is not None:
            raise ArgumentError(f"{spell('groups')} and {spell('stratify')} describe cases, so they need data.")
        splits = splits_without_data(splitting.cv, splitting.repeats, config_count)
    else:
        made = split_data(data, splitting, config_count)
        cases, splits, audit = made.cases, made.division.splits, made.audit
        table = made.table

    limit_trials(config_count, len(splits) * inner_folds)  # before the configs are drawn, which takes seconds
    configs = make_configs(params)
    trial_data = cases.data if cases else None
    planned = plan_task(task, trial_data, configs, packer=packer)
    planned.code["prepare"] = CodePart("none")  # so that adding one is a change; its own digest replaces this
    preparation = None if prepare is None else plan_prepare(prepare, trial_data, planned)
    if cases and cases.columns:
        # A run may gain a column. That may be a new feature, so it counts as an edit.
        columns = CodePart(short_hash(*sorted(map(str, cases.columns))))
        for part in filter(None, (planned, preparation)):
            part.code["the data's columns"] = columns
    info = None
    if cases and planned.data_payload:
        case_format = None
        if isinstance(task, command.Command) and command.uses_case_files(task):
            case_format = cases.file_format
            cases.file_content(range(cases.count))  # raises now if a case does not fit the format
        info = DataInfo(cases.count, *cases.digests(), content_name(*planned.data_payload), case_format)
    for message in audit["warnings"]:
        warn(message)
    return Plan(
        splitting.seed,
        configs,
        splits,
        planned,
        cases,
        info,
        splitting.allow_leakage,
        audit,
        preparation,
        case_table=table,
        divided=made,
    )
