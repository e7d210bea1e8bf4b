"""The classes and the config nodes that Hydra looks for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from foldrunner.integrations.hydra.settings import SLURM_SETTINGS, launcher_node

if TYPE_CHECKING:
    from foldrunner.executors.base import Executor


class FoldrunnerLauncher(Launcher):
    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def executor(self) -> Executor | None:
        """Where trials run; `None` is this machine. A subclass keeps its own settings out of `super().__init__`."""
        return None

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        from foldrunner.integrations.hydra.sweep import Sweep, reported_briefly

        with reported_briefly():
            self._sweep = Sweep(self._settings, self.executor(), hydra_context, task_function, config)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self._sweep.launch(job_overrides, initial_job_idx)


class FoldrunnerSlurmLauncher(FoldrunnerLauncher):
    def __init__(self, **settings: Any) -> None:
        self._slurm = {name: settings.pop(name) for name in SLURM_SETTINGS if name in settings}
        super().__init__(**settings)

    def executor(self) -> Executor:
        from foldrunner import Slurm

        return Slurm(**self._slurm)


for _name, _node in {
    "foldrunner": launcher_node(f"{__name__}.FoldrunnerLauncher"),
    "foldrunner_slurm": launcher_node(f"{__name__}.FoldrunnerSlurmLauncher") | SLURM_SETTINGS,
}.items():
    ConfigStore.instance().store(group="hydra/launcher", name=_name, node=_node, provider="foldrunner")
