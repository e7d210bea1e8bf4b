"""From the states of a job's trials to the `JobReturn` that its sweeper gets.

A sweeper expects one value for each job, so a cross-validated job returns the mean over its splits.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import CompactHydraException
from omegaconf import flag_override

from foldrunner.core.store.states import TrialState
from foldrunner.errors import FoldrunnerError, suggest
from foldrunner.integrations.call_io import TrialFailed, failure_of, returned_value
from foldrunner.integrations.hydra.composing import Job
from foldrunner.integrations.hydra.job import change_config, job_folders


class LauncherError(CompactHydraException, FoldrunnerError):
    """Hydra shows it without a traceback, which would only lead into the launcher."""


def job_return(job: Job, states: Sequence[TrialState], metric: str | list[str] | None) -> JobReturn:
    result = _without_outcome(job, states[0])
    outcome: Any = next((failure_of(state) for state in states if state.status != "done"), None)
    result.status = JobStatus.FAILED
    if outcome is None:
        try:
            outcome = _means(states, metric) if job.is_cross_validated or metric else returned_value(states[0])
            result.status = JobStatus.COMPLETED
        except TrialFailed as error:
            outcome = error
    result.return_value = LauncherError(str(outcome)) if isinstance(outcome, TrialFailed) else outcome
    return result


def _without_outcome(job: Job, first: TrialState) -> JobReturn:
    """Built here and not sent back, since the app may have resolved its own copy of the config, secrets and all."""
    config, folders = copy.deepcopy(job.composed), job_folders(first.folder)
    if not job.is_cross_validated:
        change_config(config, first.result.overrides)
    elif folders:
        fold_dir = folders["output_dir"]
        job_dir = os.path.dirname(fold_dir)
        folders = {name: job_dir if path == fold_dir else path for name, path in folders.items()}
    if folders:
        config.hydra.runtime.output_dir = folders["output_dir"]
    app_config = copy.deepcopy(config)
    with flag_override(app_config, ["readonly", "struct"], False):
        del app_config["hydra"]
    holder = copy.copy(HydraConfig.instance())
    holder.set_config(config)
    return JobReturn(
        overrides=list(job.overrides),
        cfg=app_config,
        hydra_cfg=holder.cfg,  # type: ignore[arg-type]
        working_dir=folders.get("working_dir"),
        task_name=config.hydra.job.name,
    )


def _means(states: Sequence[TrialState], metric: str | list[str] | None) -> Any:
    """Without a `metric`, in the shape that the app returns, except that a single number is just that."""
    if metric:
        return [_mean(states, name) for name in metric] if isinstance(metric, list) else _mean(states, metric)
    names = list(dict.fromkeys(name for state in states for name in state.result.metrics))
    if names == [f"score.{index}" for index in range(len(names))]:
        return [_mean(states, name) for name in names] or None
    if len(names) == 1:
        return _mean(states, names[0])
    return {name: _mean(states, name) for name in names if all(name in state.result.metrics for state in states)}


def _mean(states: Sequence[TrialState], name: str) -> float:
    for state in states:
        if name not in state.result.metrics:
            raise TrialFailed(
                f"{state.trial.describe()} returned no number for {name!r}. {suggest(name, state.result.metrics)}"
            )
    return sum(state.result.metrics[name] for state in states) / len(states)
