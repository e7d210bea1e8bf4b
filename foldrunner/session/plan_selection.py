"""Adds to a plan a search's first configs, the inner splits, and the refit with its test cases."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from foldrunner.commands.command import Command
from foldrunner.core.options.checks import MAX_TRIALS, limit_trials, spell
from foldrunner.core.options.run_options import Splitting
from foldrunner.core.options.selecting import Selecting
from foldrunner.core.run.configs import count_configs
from foldrunner.core.store.folder import content_name
from foldrunner.core.store.records import SearchInfo, Selection, split_digests
from foldrunner.data import held_out
from foldrunner.data.audit import audit_inner_splits, audit_test_set, stored_audit
from foldrunner.data.cases import Cases
from foldrunner.data.held_out import followed_by
from foldrunner.data.splits import Split, inner_splits, limit_indices
from foldrunner.errors import ArgumentError, DataError, FoldrunnerError, warn
from foldrunner.search import tpe
from foldrunner.search.space import Search, Space, draws, size_of, space_of
from foldrunner.session.plan import Plan, WithTest, make_plan


@dataclass(frozen=True)
class _Drawn:
    """Takes the place of `params`. It is counted before it is drawn, so that too large a search is refused at once."""

    space: Space
    seed: int
    in_all: int
    at_first: int

    def __len__(self) -> int:
        return self.in_all

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (config.params for config in itertools.islice(draws(self.space, self.seed), self.at_first))


def plan_selection(task: Any, data: Any, splitting: Splitting, selecting: Selecting, params: Any, prepare: Any) -> Plan:
    """Returns the checked plan of a `run_folds` call."""
    search = None
    if isinstance(params, Search):
        params, search = _first_draws(params, splitting.seed)
    selection = Selection(selecting.objective, selecting.mode, search, selecting.prune)
    config_count = count_configs(params)
    _check(selecting, selection, config_count, has_data=data is not None)
    inner_folds = selecting.inner_cv if isinstance(selecting.inner_cv, int) else 1
    plan = make_plan(task, data, splitting, params=params, prepare=prepare, inner_folds=inner_folds)
    plan = replace(plan, selection=selection)
    if selecting.refits:
        plan = _with_refit(plan, task, selecting.test, splitting)
    if selecting.inner_cv is not None:
        plan = _nested(plan, selecting.inner_cv, config_count)
    if selection.is_tpe:
        racing = plan.selection.inner or [split.info(plan.seed) for split in plan.splits]
        proposals = {split.race: [config.id for config in plan.configs] for split in racing}
        plan = replace(plan, selection=replace(plan.selection, proposals=proposals))
    return plan


def _first_draws(search: Search, seed: int) -> tuple[_Drawn, SearchInfo]:
    space = space_of(search)
    count = int(min(search.n, size_of(space), MAX_TRIALS + 1))
    if search.sampler == "random":
        return _Drawn(space, seed, count, count), SearchInfo("random", count)
    stored = tpe.to_stored(space)
    tpe.require_optuna()
    return _Drawn(space, seed, count, tpe.first_at_random(count)), SearchInfo("tpe", count, stored)


def _check(selecting: Selecting, selection: Selection, configs: int, has_data: bool) -> None:
    refit = spell("refit" if selecting.test is None else "test")
    needs_objective = {
        spell("sampler", "tpe"): selection.is_tpe,
        spell("prune"): bool(selecting.prune),
        spell("inner_cv"): selecting.inner_cv is not None,
        f"{refit} with several configs": selecting.refits and configs > 1,
    }
    for option, is_given in needs_objective.items():
        if is_given and selecting.objective is None:
            raise ArgumentError(
                f"{option} needs an objective, the metric that chooses among configs. "
                f"Name it as in {spell('maximize', 'dice')} or {spell('minimize', 'loss')}."
            )
    if not has_data and (selecting.refits or selecting.inner_cv is not None):
        option = refit if selecting.refits else spell("inner_cv")
        raise ArgumentError(f"{option} needs the cases as data, since the task cannot know these splits by itself.")


def _with_refit(plan: Plan, task: Any, test: Any, splitting: Splitting) -> Plan:
    divided = plan.divided
    assert divided and plan.data
    cases = divided.cases
    marked = held_out.marked_as_test(cases, splitting.cv)
    if test is True and held_out.validates(divided.division, marked):
        raise DataError(
            f"{spell('test', True)} cannot hold the test cases out, as they are the validation set of "
            f"{divided.division.source}. Pass a number as {spell('cv')} to draw folds from the other cases."
        )
    in_splits = np.concatenate([side for sides in divided.division.sides for side in sides])
    train = np.setdiff1d(np.arange(cases.count), np.setdiff1d(marked, in_splits))
    val, joined, with_test = marked if test is True else marked[:0], cases, None
    digest = each = ""
    apart = _cases_apart(cases, test, has_marked=bool(marked.size))
    if apart:
        held_out.refuse_other_columns(cases.data, apart.data)
        joined, (digest, each) = followed_by(cases, apart), apart.digests()
        val = np.concatenate([val, np.arange(cases.count, joined.count)])
        if isinstance(task, Command) and plan.data.case_format:
            joined.file_content(val.tolist())  # raises now if a case does not fit the format
        payload = plan.task.packer.pack_data(joined.data)
        assert payload
        with_test = WithTest(joined, payload)
    if apart and test is not True:  # the data's own test cases were audited with its splits
        plan = _with_leaks(plan, audit_test_set(cases, apart, splitting.groups, plan.allow_leakage, train=train))
    fold = plan.splits[-1].fold + 1
    refit = Split(0, fold, train, val, "refit", test_digest=digest, test_case_digests=tuple(split_digests(each)))
    payload_name = content_name(*with_test.payload) if with_test else None
    selection = replace(plan.selection, refit=refit.info(plan.seed), data_with_test=payload_name)
    return replace(plan, selection=selection, further_splits=[refit], with_test=with_test)


def _cases_apart(cases: Cases, test: Any, has_marked: bool) -> Cases | None:
    """Returns the test cases that are not among the data's own."""
    if test is None:
        return None
    if test is True:
        listed = held_out.listed_as_test(cases)
        if listed is None and not has_marked:
            raise DataError(
                f"{spell('test', True)} takes the cases that the data marks as test, but it marks none. "
                f"Give a column such as split the value 'test' for them, or pass them apart as {spell('test')}."
            )
        return listed
    try:
        return Cases(test)
    except FoldrunnerError as error:
        raise type(error)(f"{spell('test')} cannot be used. {error}") from None


def _nested(plan: Plan, inner_cv: Any, configs: int) -> Plan:
    divided = plan.divided
    assert divided
    outer = [replace(split, stage="outer") for split in plan.splits]
    parents, nested = [*outer, *plan.further_splits], []
    for parent in parents:
        splits = inner_splits(divided.cases, parent, inner_cv, divided.groups, divided.classes, plan.seed)
        limit_trials(configs, len(splits) * len(parents))
        limit_indices(len(splits) * len(parents) * divided.cases.count, spell("inner_cv"))
        nested.append((parent, splits))
    plan = _with_leaks(plan, audit_inner_splits(divided.leak_finder, nested, plan.allow_leakage))
    inner = [split for _, splits in nested for split in splits]
    selection = replace(plan.selection, inner=[split.info(plan.seed) for split in inner])
    return replace(plan, splits=outer, further_splits=[*inner, *plan.further_splits], selection=selection)


def _with_leaks(plan: Plan, leaks: list[str]) -> Plan:
    """Adds leaks that `allow_leakage` lets through to the plan's audit."""
    added = stored_audit(leaks, [])
    for message in added["warnings"]:
        warn(message)
    return replace(plan, audit=plan.audit | {key: plan.audit[key] + added[key] for key in ("leaks", "warnings")})
