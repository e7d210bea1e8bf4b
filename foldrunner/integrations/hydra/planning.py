"""Turns the app and a batch of its jobs into a plan, so that a sweep is stored and resumed as any other run is."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cloudpickle
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf

from foldrunner.core.store.records import Code, CodePart, Config
from foldrunner.integrations.hydra.composing import Job, hidden_variables, variables_read
from foldrunner.integrations.hydra.job import JobInput, run_app
from foldrunner.integrations.hydra.settings import Settings
from foldrunner.session.plan import Plan, make_plan
from foldrunner.shipping.digest import Digester
from foldrunner.shipping.load import captured_by
from foldrunner.shipping.packing import Packer
from foldrunner.shipping.script import guarded_script


class Planner:
    """Plans each batch of a sweep. The app, its data and Hydra's state are taken once, and serve every batch."""

    def __init__(self, app: TaskFunction, context: HydraContext, master: DictConfig, settings: Settings) -> None:
        self._singletons = Singleton.get_state()
        self._singletons["instances"].pop(HydraConfig, None)  # each job sets its own
        self._context = copy.copy(context)
        self._context.callbacks = copy.copy(context.callbacks)
        self._context.callbacks.callbacks = _sendable(context.callbacks.callbacks, master)
        self._packer = Packer(guarded_script(), in_inputs=(self._singletons, self._context))
        plan = make_plan(functools.partial(run_app, app=app), settings.data, settings.splitting, packer=self._packer)
        spec = replace(plan.task.spec, name=getattr(app, "__qualname__", type(app).__name__))
        # The app is all there is to the task, and this label means more to its author.
        code = {"the app" if label == "captured value app" else label: part for label, part in plan.task.code.items()}
        del code["task"]
        code |= _resolver_code(self._singletons["omegaconf_resolvers"])
        names_folds = settings.splitting.cv is None and plan.data is None
        self._plan = replace(plan, task=replace(plan.task, spec=spec, code=code), splits_may_grow=names_folds)
        self.splits = plan.splits

    def plan(self, jobs: Sequence[Job]) -> Plan:
        configs: dict[str, Config] = {}
        inputs, splits = {}, {}
        for job in jobs:
            digests = dict(configs.get(job.config.id, job.config).inputs or {})
            for trial in job.trials:
                digests[trial.split_name] = trial.digest
                splits[trial.split.fold] = trial.split
                sent = JobInput(trial.composed, self._singletons, self._context, hidden_variables(trial.composed))
                inputs[trial.id] = self._packer.pack_input(sent, "Hydra's state")
            configs[job.config.id] = replace(job.config, inputs=digests)
        named = [splits[fold] for fold in sorted(splits)] if self._plan.splits_may_grow else self.splits
        return replace(self._plan, configs=list(configs.values()), splits=named, inputs=inputs)


def _sendable(callbacks: Sequence[Any], master: DictConfig) -> list[Any]:
    """Returns the app's callbacks, with `None` for each that holds a value of the environment or cannot be pickled."""
    values = [os.environ.get(name) for name in variables_read(OmegaConf.to_container(master), master)]
    sent: list[Any] = []
    for callback, arguments in zip(callbacks, (master.hydra.callbacks or {}).values(), strict=False):
        try:
            cloudpickle.dumps(callback)
            given = repr(OmegaConf.to_container(arguments, resolve=True))
        except Exception:
            sent.append(None)
        else:
            holds_a_value = any(repr(value)[1:-1] in given for value in values if value)  # escaped as in `given`
            sent.append(None if holds_a_value else callback)
    return sent


def _resolver_code(resolvers: dict[str, Any]) -> Code:
    """Digests the app's own resolvers as part of its code, since they decide values of the config."""
    code = {}
    for name, wrapper in resolvers.items():
        function = captured_by(wrapper).get("resolver", wrapper)
        package = str(getattr(function, "__module__", "")).partition(".")[0]
        if package not in ("hydra", "omegaconf"):
            code[f"resolver {name}"] = CodePart(Digester().digest(function))
    return code
