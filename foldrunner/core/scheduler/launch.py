"""Starts one attempt, and stores its result with the code that it ran."""

from __future__ import annotations

import functools
import os
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from foldrunner.core.options.run_options import Options
from foldrunner.core.scheduler.attempt import Attempt
from foldrunner.core.scheduler.gpu_pool import Grant, Notify
from foldrunner.core.scheduler.parts import MemoryLimits, Parts, Shipment
from foldrunner.core.scheduler.placement import allocator_cap
from foldrunner.core.scheduler.process_pool import ProcessPool, Setting
from foldrunner.core.scheduler.recovery import Job, has_skipped_batches
from foldrunner.core.store.attempts import AttemptFolder, TrialFolder
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import (
    ATTEMPT_VARIABLE,
    DIAGNOSE_VARIABLE,
    LEASE_VARIABLE,
    PARENT_CARDS_VARIABLE,
    WATCHER_VARIABLE,
    AttemptSpec,
    Manifest,
    Result,
    TaskSpec,
    changed_parts,
)
from foldrunner.core.system import NO_CARDS
from foldrunner.core.system.host import available_bytes, usable_cores
from foldrunner.core.system.locks import FileLock
from foldrunner.core.system.visibility import Card
from foldrunner.errors import listing


@dataclass
class Launcher:
    """Starts the attempts of one run on this machine, and records their results."""

    folder: RunFolder
    manifest: Manifest
    options: Options
    writer: str
    lock: FileLock
    processes: ProcessPool
    parts: Parts
    inherited: dict[str, str] = field(default_factory=lambda: dict(os.environ))

    @functools.cached_property
    def _shipment(self) -> Shipment:
        return self.parts.new_shipment(self.folder)

    def setting(self, job: Job, cards: Sequence[str], threads: Mapping[str, str]) -> Setting:
        inherited = {**self.inherited, **self._shipment.variables(self.manifest.snapshot)}
        environment = base_environment(inherited, cards, self.options.gpus, threads, self.parts.watcher)
        return self.processes.setting(_task_of(self.manifest, job), environment, self.parts.modules)

    def is_ready(self, job: Job, setting: Setting) -> bool:
        # A fork server would take as long to start as the one process that prepare needs.
        return job.trial.is_prepare or self.manifest.task.kind == "command" or self.processes.is_ready(setting)

    def start(self, job: Job, grant: Grant | None, port: int, setting: Setting) -> Attempt:
        trial = self.folder.trial(job.trial.id)
        continues = self._set_up_trial_dir(job, trial)
        cards, gpu_budget = (grant.cards, grant.budget) if grant else ([], None)
        limits = memory_limits(cards, gpu_budget, None if job.trial.is_prepare else self.options.memory)
        spec = replace(
            attempt_spec(self.manifest, job, self.writer, self.parts.loader),
            cards=[card.uuid for card in cards],
            gpu_budget=gpu_budget,
            allocator_cap=limits.allocator_cap,
            restart_limits=_restart_limits(limits, grant) if self.options.restarts else {},
            snapshot=self.manifest.snapshot,
            continues=continues,
            builds_on=continues if trial.has_files and not job.trial.is_prepare else None,
        )
        folder = trial.attempt(job.attempt)
        folder.create(spec)
        if spec.cards:
            folder.update_control(cards=spec.cards, cap=spec.allocator_cap)
        own, lock = attempt_variables(folder.path, port), self.lock.descriptor
        own |= self.parts.tracker_variables(self.options.track, job.trial, folder)
        command = None
        if spec.task.kind == "command":
            command = self.parts.new_command(self.folder, self.manifest, job, folder)
            tree = self.processes.start_command(command.argv, setting.cwd, dict(setting.env) | own, folder, lock)
        else:
            tree = self.processes.start(setting, own, folder, lock)
        recorder = self.parts.new_recorder(folder, limits, spec.started)
        return Attempt(job, spec, folder, tree, port, setting, recorder, grant, command)

    def _set_up_trial_dir(self, job: Job, trial: TrialFolder) -> int | None:
        """Puts in `trial.dir` what the attempt is to find. Returns the number of the attempt that left it."""
        if job.attempt == 1:
            return None
        earlier = trial.attempt(job.attempt - 1)
        start_empty = job.start_empty or _may_have_skipped_a_batch(earlier)
        if start_empty:
            trial.set_aside(trial.work, earlier)
        if job.restores:
            earlier = trial.attempt(job.restores)
            trial.bring_back(earlier)
        if self.manifest.task.kind == "command":  # its metrics.json would pass for this attempt's
            trial.set_aside(trial.metrics_file, earlier)
        return None if start_empty and not job.restores else earlier.number

    def record(self, attempt: Attempt, result: Result, notify: Notify) -> Result:
        result = replace(result, code=attempt.spec.code)
        try:
            result = self._shipment.store_result(attempt.folder, attempt.spec, result)
        except OSError as error:  # what the task's process wrote is still there
            notify("cannot record", f"The result of {attempt.job.trial.id} could not be completed: {error}.")
        edited = changed_parts(self.folder.code(result.code), self.folder.code(self.manifest.code))
        if edited and not attempt.spec.builds_on:
            notify(
                "edited",
                f"Edited since the run began: {listing(edited)}. Configs that ran the new code are marked mixed.",
            )
        return result


def _task_of(manifest: Manifest, job: Job) -> TaskSpec:
    return manifest.prepare if job.trial.is_prepare and manifest.prepare else manifest.task


def attempt_spec(manifest: Manifest, job: Job, writer: str, loader: str) -> AttemptSpec:
    """Returns the spec of an attempt that starts now, as yet without cards, limits or a snapshot."""
    is_prepare = job.trial.is_prepare
    return AttemptSpec(
        config=job.trial.config,
        split=job.trial.split,
        number=job.attempt,
        task=_task_of(manifest, job),
        data_payload=manifest.data_payload_for(job.trial),
        code=manifest.prepare_code if is_prepare and manifest.prepare_code else manifest.code,
        writer=writer,
        started=time.time(),
        host=socket.gethostname(),
        has_shared=manifest.prepare is not None and not is_prepare,
        overrides=job.overrides,
        loader=loader,
    )


def memory_limits(cards: Sequence[Card], gpu_budget: int | None, ram_budget: int | None) -> MemoryLimits:
    return MemoryLimits(
        gpu_budget=gpu_budget,
        allocator_cap=allocator_cap(gpu_budget) if gpu_budget else None,
        gpu_capacity=min(filter(None, (card.capacity for card in cards)), default=None),
        ram_budget=ram_budget,
        ram_capacity=available_bytes(),
    )


def _may_have_skipped_a_batch(attempt: AttemptFolder) -> bool:
    """Tells whether an attempt's checkpoints may come after a batch that it skipped for lack of memory."""
    told = attempt.events.values("out of memory")
    result = attempt.result() if told else None
    return "survived" in told or (result is not None and has_skipped_batches(result))


def _restart_limits(limits: MemoryLimits, grant: Grant | None) -> dict[str, int]:
    """Returns what a trial must stay under: its budgets, or else what was free at its start."""
    gpu = limits.gpu_budget
    if grant and not gpu:
        gpu = min(filter(None, (grant.before[card.uuid].free for card in grant.cards)), default=None)
    by_figure = {"gpu": gpu, "allocated": allocator_cap(gpu)} if gpu else {}
    if ram := limits.ram_budget or limits.ram_capacity:
        by_figure["ram"] = ram
    return by_figure


_STARTUP_FOLDER = str(Path(__file__).parents[1] / "trial" / "startup")
# With these, Lightning, torch and others take a trial for one rank of a larger launch and wait for the rest.
_RANK_VARIABLES = {
    *("LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"),
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"),
    *("SLURM_STEP_NUM_TASKS", "SLURM_TASKS_PER_NODE", "PMI_RANK", "PMI_SIZE", "PMIX_RANK"),
    *("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
}
_TORCHS_RANKS = {"RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK"}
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
    """Returns the variables that no library reads as it loads, which a process started early can still be given."""
    return {ATTEMPT_VARIABLE: str(attempt), "MASTER_PORT": str(port), "PET_MASTER_PORT": str(port)}  # PET: torchrun


def with_startup_hooks(environment: Mapping[str, str], watcher: str) -> dict[str, str]:
    """Returns an environment in which every Python process runs our `sitecustomize`."""
    path = os.pathsep.join(filter(None, [_STARTUP_FOLDER, environment.get("PYTHONPATH")]))
    return {**environment, "PYTHONPATH": path, WATCHER_VARIABLE: watcher}


def launch_variables(inherited: Mapping[str, str]) -> set[str]:
    """Returns the variables of an outer launch. Without its size, a `RANK` is the user's own, such as an adapter's."""
    if "WORLD_SIZE" in inherited and not _TORCHS_RANKS.isdisjoint(inherited):
        return {*_RANK_VARIABLES, *_TORCHS_RANKS, "WORLD_SIZE"}
    return _RANK_VARIABLES


def base_environment(
    inherited: Mapping[str, str], cards: Sequence[str], gpus: int | None, threads: Mapping[str, str], watcher: str
) -> dict[str, str]:
    """Returns the variables that are fixed as the process starts, since libraries read them as they load.

    Without leased `cards`, CUDA_VISIBLE_DEVICES is left to the user, who may have AMD's. Only `gpus=0` hides all cards.
    """
    hidden = launch_variables(inherited)
    environment = {
        "PYTHONUNBUFFERED": "1",  # so that the log is whole after a crash
        "PYTHONHASHSEED": "0",  # so that the order of a set is the same in every attempt
        **{name: value for name, value in inherited.items() if name not in hidden},
        **threads,
    }
    if cards or gpus == 0:
        environment[LEASE_VARIABLE] = ",".join(cards)
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(cards) or NO_CARDS
    if "CUDA_VISIBLE_DEVICES" in inherited:
        environment[PARENT_CARDS_VARIABLE] = inherited["CUDA_VISIBLE_DEVICES"]
    environment = with_startup_hooks(environment, watcher)
    environment.pop(DIAGNOSE_VARIABLE, None)  # a trial's readings go to its own folder
    if len(cards) > 1:
        environment["MASTER_ADDR"] = "127.0.0.1"
        environment.pop("SLURM_JOB_ID", None)  # with it, Ignite looks for the rank variables that were dropped
    return environment
