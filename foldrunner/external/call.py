"""`Run.test`: plans each external set as a run whose trials only predict, and takes it through a session.

So a set gets all that a run has: fresh processes, budgets, executors, and a resume that notices edits. A trained trial
is the input of the trial that predicts with it, so training it again outdates its predictions.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from foldrunner.commands import command
from foldrunner.core.options.checks import choice, flag, spell
from foldrunner.core.options.declaring import declared_in, refuse_unknown, take
from foldrunner.core.options.run_options import Options, Policy
from foldrunner.core.options.safe_text import printable
from foldrunner.core.store.folder import RunFolder, content_name
from foldrunner.core.store.records import CodePart, Config, DataInfo
from foldrunner.core.store.sets import Per, SetInfo, read_sets, write_set
from foldrunner.core.trial.set_trial import Member, Members
from foldrunner.data.splits import Split
from foldrunner.errors import ArgumentError, FoldrunnerError, RunFailed, listing, suggest, warn
from foldrunner.external.audit import AuditedSet, audited_sets, check_names
from foldrunner.results.choices import Best
from foldrunner.results.external_sets import ExternalSet, Predictor, lacking_folds, predictors_of
from foldrunner.results.publishing import publish_results
from foldrunner.results.run import Run
from foldrunner.results.view import RunView
from foldrunner.session.plan import Plan
from foldrunner.session.session import open_session, refuse_recursion
from foldrunner.session.tasks import plan_prepare, plan_task

_DEFAULTS = {
    "per": "trial",
    "config": None,
    "groups": None,
    "allow_leakage": False,
    "prepare": None,
    "executor": None,
}


def test_sets(path: Path, predict: Callable[..., Any] | str | command.Command, sets: Any, /, **given: Any) -> bool:
    """Predicts each set, and returns whether every ensemble can be scored or is on its way.

    Raises:
        RunFailed: A set has no ensemble that can be scored, or `fail_fast` fired.
    """
    refuse_recursion()
    refuse_unknown(given, _DEFAULTS | declared_in(Options, Policy))
    given = _DEFAULTS | {"on_change": "rerun"} | given
    options, policy = take(Options, given), take(Policy, given)
    _refuse_what_is_for_training(options, policy)
    per: Per = "config" if choice(given["per"], "per", ("trial", "config")) == "config" else "trial"
    folder = RunFolder(path)
    view, stored = RunView(folder), {info.name: info.position for info in read_sets(folder)}
    check_names(sets, list(stored))
    configs = _chosen_configs(view, given["config"])
    predictors = [predictor for config in _complete(view, configs) for predictor in predictors_of(view, config, per)]

    plans = {}
    for one in audited_sets(view, sets, given["groups"], flag(given["allow_leakage"], "allow_leakage")):
        plan = _plan(view, one, per, predictors, predict, given["prepare"])
        position = stored.setdefault(one.name, max(stored.values(), default=-1) + 1)
        plans[SetInfo(one.name, _version(plan, per), per, position, given["config"] is None)] = plan

    ended = []
    for info, plan in plans.items():
        with open_session(info.folder(folder).path, options, policy, executor=given["executor"]) as session:
            write_set(folder, info)
            outcome = session.run_plan(plan)
            if not outcome.detached:
                session.publish()
                ended.append(info)
        if outcome.stopped:
            publish_results(RunView(folder))
            raise RunFailed(f"The test on {info.name!r} has stopped: {outcome.stopped}.", Run(path))
    return _conclude(RunView(folder), ended, {config.id for config in configs})


def _refuse_what_is_for_training(options: Options, policy: Policy) -> None:
    if options.track:
        raise ArgumentError(f"{spell('track')} follows training, and a test has none. Leave it out.")
    if policy.on_change != "rerun":
        raise ArgumentError(
            f"{spell('on_change', policy.on_change)} is for training. A test always predicts anew what has changed."
        )


def _chosen_configs(view: RunView, chosen: Any) -> list[Config]:
    """Returns the configs that `chosen` names, and by default all that were not pruned."""
    if chosen is None:
        return [config for config in view.configs if config.id not in view.pruned]
    known = {config.id: config for config in view.configs}
    several = chosen if isinstance(chosen, Iterable) and not isinstance(chosen, (str, Mapping, Best)) else [chosen]
    configs = {}
    for one in several:
        config_id = one.config if isinstance(one, Best) else str(one)
        if config_id not in known:
            raise ArgumentError(f"{spell('config', one)} is no config's id, nor run.best(). {suggest(one, known)}")
        configs[config_id] = known[config_id]
    return list(configs.values())


def _complete(view: RunView, configs: list[Config]) -> list[Config]:
    """Returns the configs whose trials are all done, and refuses a call that has none."""
    lacking = {config.id: lacking_folds(view, config.id) for config in configs}
    complete = [config for config in configs if not lacking[config.id]]
    if not complete:
        reasons = listing((f"{view.names[config]}: {reason}" for config, reason in lacking.items()), separator="\n  ")
        remedy = "Wait for the run" if view.folder.has_writer() else "Resume the run"
        raise FoldrunnerError(printable(f"No config has all its trials done. {remedy}, and test then.\n  {reasons}"))
    return complete


def _plan(view: RunView, one: AuditedSet, per: Per, predictors: list[Predictor], predict: Any, prepare: Any) -> Plan:
    cases, configs = one.cases, _configs_of(predictors)
    task = plan_task(predict, cases.data, configs)
    task.code["prepare"] = CodePart("none")  # as in a run, so that adding one is a change
    assert task.data_payload
    case_format = None
    if isinstance(predict, command.Command) and command.uses_case_files(predict):
        if any("{train}" in word.replace("{{", "") for word in predict.argv):
            raise ArgumentError("A test trains nothing, so its command has no {train}. The set is {val}.")
        case_format = cases.file_format
        cases.file_content(range(cases.count))  # raises now if a case does not fit the format
    every, places = np.arange(cases.count), [(split.repeat, split.fold) for split in view.manifest.splits]
    return Plan(
        seed=view.manifest.seed,
        configs=configs,
        splits=[Split(*place, every[:0], every, "test") for place in (places if per == "trial" else [(0, 0)])],
        task=task,
        cases=cases,
        data=DataInfo(cases.count, *cases.digests(), content_name(*task.data_payload), case_format),
        allow_leakage=bool(one.audit["leaks"]),
        audit=one.audit,
        prepare=None if prepare is None else plan_prepare(prepare, cases.data, task),
        inputs={predictor.trial.id: _input_of(view, one.name, per, predictor) for predictor in predictors},
        case_table=one.table,
    )


def _version(plan: Plan, per: Per) -> str:
    """Names a set's folder by what a run cannot change: its cases, and its folds, to which a sweep may add."""
    assert plan.data
    folds = sorted({split.fold for split in plan.splits})
    return f"{per}-{content_name(f'{plan.data.digest}{folds}'.encode())[:10]}"


def _configs_of(predictors: list[Predictor]) -> list[Config]:
    """Gives each config the splits on which it predicts. In a nested run, those are the ones that chose it."""
    inputs: dict[str, dict[str, str]] = {}
    for predictor in predictors:
        inputs.setdefault(predictor.trial.config.id, {})[predictor.trial.split.name] = predictor.digest
    configs = {predictor.trial.config.id: predictor.trial.config for predictor in predictors}
    return [replace(config, requested=True, inputs=inputs[config.id]) for config in configs.values()]


def _input_of(view: RunView, name: str, per: Per, predictor: Predictor) -> bytes:
    trained = [Member.of(state) for state in predictor.trained]
    return pickle.dumps(Members(str(view.folder.path), name, per, trained))


def _conclude(view: RunView, ended: list[SetInfo], asked: set[str]) -> bool:
    """Brings the run's report up to date, and tells of the ensembles that cannot be scored."""
    publish_results(view)
    reasons, has_failed = [], False
    for info in ended:
        ensembles = [one for one in ExternalSet(view, info).ensembles(most_array_bytes=0) if one.config in asked]
        reasons += [f"{view.names[one.config]} on {info.name!r}: {one.absent}" for one in ensembles if one.absent]
        has_failed = has_failed or all(one.absent for one in ensembles)
    message = printable("These ensembles are not scored:\n  " + listing(reasons, separator="\n  "))
    if has_failed:
        raise RunFailed(message, Run(view.folder.path))
    if reasons:
        warn(message)
    return not reasons
