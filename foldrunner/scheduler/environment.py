"""The environment of an attempt. It is fixed at exec, since libraries read it as they load."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from foldrunner.store.readings import DIAGNOSE_VARIABLE
from foldrunner.store.records import ATTEMPT_VARIABLE, PARENT_CARDS_VARIABLE
from foldrunner.system.host import usable_cores

_STARTUP_FOLDER = str(Path(__file__).parents[1] / "worker" / "startup")
# With these, Lightning, torch and others take a trial for one rank of a larger launch and wait for the rest.
_RANK_VARIABLES = {
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"),
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"),
    *("SLURM_STEP_NUM_TASKS", "SLURM_TASKS_PER_NODE", "PMI_RANK", "PMI_SIZE", "PMIX_RANK"),
    *("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
}
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS",
)


def thread_settings(inherited: Mapping[str, str], cpus: int | None, at_once: int) -> dict[str, str]:
    """Shares the cores among the trials that run at once, as each library would else start a thread per core."""
    if cpus is not None:
        return dict.fromkeys(_THREAD_VARIABLES, str(cpus))
    if at_once <= 1 or "OMP_NUM_THREADS" in inherited:
        return {}
    return {name: str(max(1, usable_cores() // at_once)) for name in _THREAD_VARIABLES if name not in inherited}


def attempt_variables(attempt: Path, port: int) -> dict[str, str]:
    """What no library reads as it loads, so that a process which was started early can still be given it."""
    return {ATTEMPT_VARIABLE: str(attempt), "MASTER_PORT": str(port), "PET_MASTER_PORT": str(port)}  # PET: torchrun


def with_startup_hooks(environment: Mapping[str, str]) -> dict[str, str]:
    """So that every Python process under it runs our `sitecustomize`."""
    path = os.pathsep.join(filter(None, [_STARTUP_FOLDER, environment.get("PYTHONPATH")]))
    return {**environment, "PYTHONPATH": path}


def base_environment(inherited: Mapping[str, str], cards: Sequence[str], threads: Mapping[str, str]) -> dict[str, str]:
    environment = {
        "PYTHONUNBUFFERED": "1",  # so that the log is whole after a crash
        "PYTHONHASHSEED": "0",  # so that the order of a set is the same in every attempt
        **{name: value for name, value in inherited.items() if name not in _RANK_VARIABLES},
        **threads,
        "CUDA_VISIBLE_DEVICES": ",".join(cards),
    }
    if "CUDA_VISIBLE_DEVICES" in inherited:
        environment[PARENT_CARDS_VARIABLE] = inherited["CUDA_VISIBLE_DEVICES"]
    environment = with_startup_hooks(environment)
    environment.pop(DIAGNOSE_VARIABLE, None)  # a trial's readings go to its own folder
    if len(cards) > 1:
        environment["MASTER_ADDR"] = "127.0.0.1"
        environment.pop("SLURM_JOB_ID", None)  # with it, Ignite looks for the rank variables that were dropped
    return environment
