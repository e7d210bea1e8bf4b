"""Defines the classes and the config nodes that Hydra looks for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from foldrunner.integrations.hydra.settings import Settings, launcher_defaults


class FoldrunnerLauncher(Launcher):
    _on_slurm = False

    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        from foldrunner.integrations.hydra.sweep import Sweep, reported_briefly

        with reported_briefly():
            settings = Settings.parse(self._settings, on_slurm=self._on_slurm)
            self._sweep = Sweep(settings, hydra_context, task_function, config)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self._sweep.launch(job_overrides, initial_job_idx)


class FoldrunnerSlurmLauncher(FoldrunnerLauncher):
    _on_slurm = True


for _name, _kind in {"foldrunner": FoldrunnerLauncher, "foldrunner_slurm": FoldrunnerSlurmLauncher}.items():
    _node = {"_target_": f"{__name__}.{_kind.__name__}", "_convert_": "all"}
    _node |= launcher_defaults(on_slurm=_kind._on_slurm)
    ConfigStore.instance().store(group="hydra/launcher", name=_name, node=_node, provider="foldrunner")
