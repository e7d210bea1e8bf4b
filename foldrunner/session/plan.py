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
from foldrunner.data.audit import audit_splits
from foldrunner.data.cases import Cases
from foldrunner.data.held_out import classes_around_tests, divide_around_tests
from foldrunner.data.plain_columns import case_table
from foldrunner.data.splits import Division, Split, divide, splits_without_data
from foldrunner.errors import ArgumentError, warn
from foldrunner.session.tasks import PlannedTask, plan_prepare, plan_task
from foldrunner.shipping.packing import Packer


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
    is_apart: bool  # no case, group or file is on both sides of a split
    table: CaseTable
    groups: list[Any] | None
    classes: list[Any] | None


def split_data(data: Any, splitting: Splitting, configs: int = 1, around_tests: bool = False) -> SplitData:
    """`around_tests` keeps the cases that the data marks as test out of every split."""
    cases, groups, stratify = Cases(data), splitting.groups, splitting.stratify
    group_values = None if groups is None else cases.values(groups, "groups")
    classes = None
    if stratify is not None and around_tests:
        classes = classes_around_tests(cases, splitting.cv, stratify)
    elif stratify is not None:
        classes = cases.values(stratify, "stratify")
    draw = divide_around_tests if around_tests else divide
    division = draw(cases, splitting.cv, group_values, classes, splitting.repeats, splitting.seed, configs)
    group_column = cases.find_column(groups) if isinstance(groups, str) else None
    class_column = cases.find_column(stratify) if isinstance(stratify, str) else None
    audit, is_apart = audit_splits(cases, division, group_values, group_column, classes, splitting.allow_leakage)
    table = case_table(cases, division, group_values, [group_column, class_column])
    return SplitData(cases, division, audit, is_apart, table, group_values, classes)


def make_plan(
    task: Any,
    data: Any,
    splitting: Splitting,
    *,
    params: Any = None,
    prepare: Any = None,
    packer: Packer | None = None,
    around_tests: bool = False,
    inner_folds: int = 1,
) -> Plan:
    if inspect.isfunction(data) and not callable(task):
        raise ArgumentError("The task comes first, and then the data, as in run_folds(train, 'cases.csv').")
    config_count = count_configs(params)

    made, cases, table, is_drawn = None, None, None, False
    audit: dict[str, Any] = {"warnings": [], "leaks": [], "balance": []}
    if data is None:
        if splitting.groups is not None or splitting.stratify is not None:
            raise ArgumentError(f"{spell('groups')} and {spell('stratify')} describe cases, so they need data.")
        splits = splits_without_data(splitting.cv, splitting.repeats, config_count)
    else:
        made = split_data(data, splitting, config_count, around_tests)
        cases, splits, audit = made.cases, made.division.splits, made.audit
        is_drawn, table = made.division.is_drawn, made.table

    limit_trials(config_count, len(splits) * inner_folds)  # before the configs are drawn, which takes seconds
    configs = make_configs(params)
    trial_data = cases.data if cases else None
    planned = plan_task(task, trial_data, configs, packer=packer)
    planned.code["prepare"] = CodePart("none")  # so that adding one is a change; its own digest replaces this
    preparation = None if prepare is None else plan_prepare(prepare, trial_data, planned)
    info = None
    if cases and planned.data_payload:
        case_format = None
        if isinstance(task, command.Command) and command.uses_case_files(task):
            case_format = cases.file_format
            cases.file_content(range(cases.count))  # raises now if a case does not fit the format
        info = DataInfo(cases.count, *cases.digests(), content_name(*planned.data_payload), case_format)
    for message in audit["warnings"]:
        warn(message)
    if isinstance(task, command.Command):
        unseen = command.unseen_splits(task, splits[-1].fold + 1, is_drawn)
        if unseen:
            warn(unseen)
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
