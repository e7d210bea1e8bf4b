"""The plan: all that a run is, checked, before anything is written or started."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from foldrunner.errors import ArgumentError
from foldrunner.options import flag, whole_number
from foldrunner.plan import command
from foldrunner.plan.cases import Cases
from foldrunner.plan.configs import count_configs, make_configs
from foldrunner.plan.splits import Split, make_splits, refuse_leakage, splits_without_data
from foldrunner.plan.task import PlannedTask, plan_task
from foldrunner.store.folder import content_name
from foldrunner.store.records import Config, DataInfo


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
) -> Plan:
    repeats = whole_number(repeats, "repeats")
    seed = whole_number(seed, "seed", least=0)
    if seed >= 2**32:
        raise ArgumentError(f"seed={seed} must be under 2**32.")
    allow_leakage = flag(allow_leakage, "allow_leakage")
    config_count = count_configs(params)

    cases = None if data is None else Cases(data)
    if cases is None:
        if groups is not None or stratify is not None:
            raise ArgumentError("groups and stratify describe cases, so they need data.")
        splits = splits_without_data(cv, repeats, config_count)
    else:
        group_values = None if groups is None else cases.values(groups, "groups")
        classes = None if stratify is None else cases.values(stratify, "stratify")
        splits = make_splits(cases, cv, group_values, classes, repeats, seed, config_count)
        if not allow_leakage:
            refuse_leakage(splits, group_values)

    configs = make_configs(params)
    planned = plan_task(task, cases and cases.data, configs)
    info = None
    if cases and planned.data_payload:
        case_format = None
        if isinstance(task, command.Command) and command.uses_case_files(task):
            case_format = cases.file_format
            cases.file_content(range(cases.count))  # raises now if a case does not fit the format
        info = DataInfo(cases.count, *cases.digests(), content_name(planned.data_payload), case_format)
    return Plan(seed, configs, splits, planned, cases, info, allow_leakage)
