"""Starts one attempt, and stores its result with the code that it ran."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from foldrunner.capture.usage import UsageRecords
from foldrunner.errors import listing
from foldrunner.options.run_options import Options
from foldrunner.plan.command import substitute
from foldrunner.scheduler.attempt import Attempt
from foldrunner.scheduler.command_curves import CommandCurves
from foldrunner.scheduler.environment import attempt_variables, base_environment
from foldrunner.scheduler.gpu_pool import Grant, Notify
from foldrunner.scheduler.placement import allocator_cap
from foldrunner.scheduler.process_pool import ProcessPool, Setting
from foldrunner.scheduler.recorder import Recorder
from foldrunner.scheduler.recovery import Job
from foldrunner.scheduler.stored_scripts import with_stored_script
from foldrunner.scheduler.wandb_variables import wandb_variables
from foldrunner.store.allocators import AllocatorFiles, Orders
from foldrunner.store.attempts import TrialFolder
from foldrunner.store.folder import RunFolder
from foldrunner.store.records import AttemptSpec, Manifest, Result, TaskSpec, changed_parts
from foldrunner.store.timeline import Timeline
from foldrunner.store.usage import Journal
from foldrunner.system.host_memory import available_bytes
from foldrunner.system.locks import FileLock


@dataclass
class Launcher:
    folder: RunFolder
    manifest: Manifest
    options: Options
    writer: str
    lock: FileLock
    processes: ProcessPool
    inherited: dict[str, str] = field(default_factory=lambda: dict(os.environ))

    @functools.cached_property
    def _records(self) -> UsageRecords:
        return UsageRecords(self.folder)

    def setting(self, job: Job, cards: Sequence[str], threads: Mapping[str, str]) -> Setting:
        snapshot = self.manifest.snapshot
        stored = self._records.stored_call(snapshot).call.variables if snapshot else {}
        return self.processes.setting(self.task(job), base_environment(self.inherited | stored, cards, threads))

    def is_ready(self, job: Job, setting: Setting) -> bool:
        # A fork server would take as long to start as the one process that prepare needs.
        return self.task(job).kind == "command" or job.trial.is_prepare or self.processes.is_ready(setting)

    def task(self, job: Job) -> TaskSpec:
        return self.manifest.prepare if job.trial.is_prepare and self.manifest.prepare else self.manifest.task

    def start(self, job: Job, grant: Grant | None, port: int, setting: Setting) -> Attempt:
        trial = self.folder.trial(job.trial.id)
        builds_on = self._make_way(job, trial)
        budget = grant.budget if grant else None
        timeline = Timeline(
            gpu_budget=budget,
            allocator_cap=allocator_cap(budget) if budget else None,
            gpu_capacity=min(filter(None, (card.capacity for card in grant.cards)), default=None) if grant else None,
            ram_budget=None if job.trial.is_prepare else self.options.memory,
            ram_capacity=available_bytes(),
        )
        spec = AttemptSpec(
            config=job.trial.config,
            split=job.trial.split,
            number=job.attempt,
            task=self.task(job),
            data_payload=self.manifest.data_payload_for(job.trial),
            code=(job.trial.is_prepare and self.manifest.prepare_code) or self.manifest.code,
            writer=self.writer,
            started=time.time(),
            host=socket.gethostname(),
            has_shared=self.manifest.prepare is not None and not job.trial.is_prepare,
            cards=[card.uuid for card in grant.cards] if grant else [],
            gpu_budget=budget,
            allocator_cap=timeline.allocator_cap,
            overrides=job.overrides,
            restart_limits=_restart_limits(timeline, grant) if self.options.restarts else {},
            snapshot=self.manifest.snapshot,
            builds_on=builds_on,
        )
        folder = trial.attempt(job.attempt)
        folder.create(spec)
        if spec.cards:
            AllocatorFiles(folder.path).write_orders(Orders(spec.cards, spec.allocator_cap))
        own, lock = attempt_variables(folder.path, port), self.lock.descriptor
        own |= wandb_variables(self.options.track, job.trial, folder)
        if spec.task.kind == "command":
            argv = command_line(self.folder, self.manifest, job)
            if spec.snapshot:
                argv = with_stored_script(argv, setting.cwd, self._records.stored_call(spec.snapshot).snapshot, folder)
            tree = self.processes.start_command(argv, setting.cwd, dict(setting.env) | own, folder, lock)
        else:
            tree = self.processes.start(setting, own, folder, lock)
        curves = CommandCurves(folder, spec.task.patterns) if spec.task.patterns else None
        return Attempt(job, spec, folder, tree, port, setting, Recorder(folder, timeline, spec.started), grant, curves)

    def _make_way(self, job: Job, trial: TrialFolder) -> int | None:
        """Puts in `trial.dir` what the attempt is to find. Gives the number of the attempt that left it."""
        if job.attempt == 1:
            return None
        earlier = trial.attempt(job.attempt - 1)
        if job.start_empty:
            trial.set_aside(trial.work, earlier)
        if job.restores:
            earlier = trial.attempt(job.restores)
            trial.bring_back(earlier)
        if self.manifest.task.kind == "command":  # its metrics.json would pass for this attempt's
            trial.set_aside(trial.metrics_file, earlier)
        return earlier.number if trial.has_files and not job.trial.is_prepare else None

    def record(self, attempt: Attempt, result: Result, notify: Notify) -> Result:
        result = replace(result, code=attempt.spec.code)
        with contextlib.suppress(OSError):
            result = self._records.complete(attempt.folder, attempt.spec, result)
        edited = changed_parts(self.folder.code(result.code), self.folder.code(self.manifest.code))
        if edited and not attempt.spec.builds_on:
            notify(
                "edited",
                f"Edited since the run began: {listing(edited)}. Configs that ran the new code are marked mixed.",
            )
        try:
            attempt.folder.write_result(result)
            if result.inputs:
                Journal(attempt.folder).remove()
        except OSError as error:  # what the worker wrote is still there
            notify("cannot record", f"The result of {attempt.job.trial.id} could not be completed: {error}.")
        return result


def command_line(folder: RunFolder, manifest: Manifest, job: Job) -> list[str]:
    split, data = job.trial.split, manifest.data
    values = {
        **job.params,
        "fold": split.fold,
        "repeat": split.repeat,
        "seed": split.seed,
        "dir": folder.trial(job.trial.id).work,
    }
    if data and data.case_format:
        values |= {side: folder.cases_file(split, side, data.case_format) for side in ("train", "val")}
    return substitute(manifest.task.argv, values)


def _restart_limits(timeline: Timeline, grant: Grant | None) -> dict[str, int]:
    """What a trial must stay under: its budgets, or else what was free at its start."""
    gpu = timeline.gpu_budget
    if grant and not gpu:
        gpu = min(filter(None, (grant.before[card.uuid].free for card in grant.cards)), default=None)
    limits = {"gpu": gpu, "allocated": allocator_cap(gpu)} if gpu else {}
    if ram := timeline.ram_budget or timeline.ram_capacity:
        limits["ram"] = ram
    return limits
