"""The plan: all that a run is, checked, before anything is written or started."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from foldrunner.errors import ArgumentError, warn
from foldrunner.options import flag, whole_number
from foldrunner.plan import command
from foldrunner.plan.audit import audit_splits
from foldrunner.plan.cases import Cases
from foldrunner.plan.configs import count_configs, make_configs
from foldrunner.plan.payload import Packer
from foldrunner.plan.splits import Division, Split, divide, splits_without_data
from foldrunner.plan.task import PlannedTask, plan_prepare, plan_task
from foldrunner.store.folder import content_name
from foldrunner.store.records import CodePart, Config, DataInfo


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


@dataclass(frozen=True)
class SplitData:
    """The part of a plan that needs no task."""

    cases: Cases
    division: Division
    audit: dict[str, Any]


def split_data(
    data: Any,
    *,
    cv: Any = None,
    groups: Any = None,
    stratify: Any = None,
    allow_leakage: bool = False,
    repeats: int = 1,
    seed: int = 0,
    configs: int = 1,
) -> SplitData:
    repeats, seed = whole_number(repeats, "repeats"), _checked_seed(seed)
    cases = Cases(data)
    group_values = None if groups is None else cases.values(groups, "groups")
    classes = None if stratify is None else cases.values(stratify, "stratify")
    division = divide(cases, cv, group_values, classes, repeats, seed, configs)
    group_column = cases.find_column(groups) if isinstance(groups, str) else None
    return SplitData(cases, division, audit_splits(cases, division, group_values, group_column, classes, allow_leakage))


def _checked_seed(given: object) -> int:
    seed = whole_number(given, "seed", least=0)
    if seed >= 2**32:
        raise ArgumentError(f"seed={seed} must be under 2**32.")
    return seed


def make_plan(
    task: Any,
    data: Any = None,
    *,
    cv: Any = None,
    groups: Any = None,
    stratify: Any = None,
    allow_leakage: bool = False,
    repeats: int = 1,
    seed: int = 0,
    params: Any = None,
    prepare: Any = None,
    packer: Packer | None = None,
) -> Plan:
    repeats, seed = whole_number(repeats, "repeats"), _checked_seed(seed)
    allow_leakage = flag(allow_leakage, "allow_leakage")
    config_count = count_configs(params)

    cases = None
    audit: dict[str, Any] = {"warnings": [], "leaks": [], "balance": []}
    if data is None:
        if groups is not None or stratify is not None:
            raise ArgumentError("groups and stratify describe cases, so they need data.")
        splits = splits_without_data(cv, repeats, config_count)
    else:
        made = split_data(
            data,
            cv=cv,
            groups=groups,
            stratify=stratify,
            allow_leakage=allow_leakage,
            repeats=repeats,
            seed=seed,
            configs=config_count,
        )
        cases, splits, audit = made.cases, made.division.splits, made.audit

    configs = make_configs(params)
    planned = plan_task(task, cases and cases.data, configs, packer=packer)
    planned.code["prepare"] = CodePart("none")  # so that adding one is a change; its own digest replaces this
    preparation = None if prepare is None else plan_prepare(prepare, cases and cases.data)
    info = None
    if cases and planned.data_payload:
        case_format = None
        if isinstance(task, command.Command) and command.uses_case_files(task):
            case_format = cases.file_format
            cases.file_content(range(cases.count))  # raises now if a case does not fit the format
        info = DataInfo(cases.count, *cases.digests(), content_name(*planned.data_payload), case_format)
    for message in audit["warnings"]:
        warn(message)
    return Plan(seed, configs, splits, planned, cases, info, allow_leakage, audit, preparation)
