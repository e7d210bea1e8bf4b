"""Runs Hydra's own `run_job` in a trial's process, on a config that the parent composed."""

from __future__ import annotations

import copy
import os
from dataclasses import dataclass
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobStatus, run_job, setup_globals
from hydra.experimental.callback import Callback
from hydra.types import HydraContext, TaskFunction
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf, flag_override

from foldrunner.core.store import files
from foldrunner.core.store.attempts import TrialFolder
from foldrunner.core.store.records import DEBUGGER_VARIABLE
from foldrunner.core.trial.trial import Trial
from foldrunner.integrations.call_io import load_input, store_outcome


@dataclass(frozen=True)
class JobInput:
    """Holds what the parent sends to one trial."""

    config: DictConfig  # unresolved, so that it holds no value of the environment
    singletons: Any
    context: HydraContext  # with `None` for each callback that the trial makes anew
    hidden_variables: list[str]


def run_app(trial: Trial, app: TaskFunction) -> dict[str, float] | None:
    job: JobInput = load_input(trial)
    return store_outcome(trial, lambda: _run(trial, app, job), job.hidden_variables)


def job_folders(folder: TrialFolder) -> dict[str, str]:
    """Returns `output_dir` and `working_dir`, once the job has started."""
    return files.read_json_if_sound(folder.hydra_folders_file)


def change_config(config: DictConfig, changes: dict[str, Any]) -> None:
    with flag_override(config, "readonly", False):
        for key, value in changes.items():
            OmegaConf.update(config, key, value)


def _run(trial: Trial, app: TaskFunction, job: JobInput) -> Any:
    setup_globals()
    Singleton.set_state(job.singletons)
    change_config(job.config, trial._spec.overrides)
    if DEBUGGER_VARIABLE in os.environ:  # else it would write over the job's own output
        change_config(job.config, {"hydra.sweep.dir": str(trial.dir)})
    callbacks = job.context.callbacks
    callbacks.callbacks = [
        _FolderNote(trial._folder.trial),
        *(_new_callback(job, index) if sent is None else sent for index, sent in enumerate(callbacks.callbacks)),
    ]
    ended = run_job(
        hydra_context=job.context,
        task_function=app,
        config=job.config,
        job_dir_key="hydra.sweep.dir",
        job_subdir_key="hydra.sweep.subdir",
    )
    if ended.status != JobStatus.COMPLETED:
        raise ended._return_value  # the property would print a line that the parent prints too
    return ended.return_value


def _new_callback(job: JobInput, index: int) -> Any:
    config = copy.deepcopy(job.config)  # set_config makes it read-only
    HydraConfig.instance().set_config(config)
    allowed = getattr(job.context, "execution_whitelist", None)  # from Hydra 1.4
    limits = {} if allowed is None else {"_execution_whitelist_": allowed}
    return instantiate(list(config.hydra.callbacks.values())[index], **limits)


class _FolderNote(Callback):
    """Records a trial's Hydra folder, whose name only `run_job` works out."""

    def __init__(self, folder: TrialFolder) -> None:
        self._file = folder.hydra_folders_file

    def on_job_start(self, config: DictConfig, **_: Any) -> None:
        files.publish_json(self._file, {"output_dir": config.hydra.runtime.output_dir, "working_dir": os.getcwd()})
