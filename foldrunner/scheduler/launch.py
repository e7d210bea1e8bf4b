"""Starts one attempt."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from foldrunner.capture import sources
from foldrunner.options.run_options import Options
from foldrunner.plan.command import substitute
from foldrunner.scheduler.attempt import Attempt
from foldrunner.scheduler.command_curves import CommandCurves
from foldrunner.scheduler.environment import attempt_variables, base_environment
from foldrunner.scheduler.gpu_pool import Grant
from foldrunner.scheduler.placement import allocator_cap
from foldrunner.scheduler.process_pool import ProcessPool, Setting
from foldrunner.scheduler.recorder import Recorder
from foldrunner.scheduler.recovery import Job
from foldrunner.scheduler.wandb_variables import wandb_variables
from foldrunner.store.folder import RunFolder
from foldrunner.store.records import AttemptSpec, CodePart, Manifest, TaskSpec, changed_parts
from foldrunner.store.timeline import Timeline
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

    def setting(self, job: Job, cards: Sequence[str], threads: Mapping[str, str]) -> Setting:
        task = self.task(job)
        return self.processes.setting(task, base_environment(self.inherited, cards, threads, task.kind == "command"))

    def is_ready(self, job: Job, setting: Setting) -> bool:
        # A fork server would take as long to start as the one process that prepare needs.
        return self.task(job).kind == "command" or job.trial.is_prepare or self.processes.is_ready(setting)

    def task(self, job: Job) -> TaskSpec:
        return self.manifest.prepare if job.trial.is_prepare and self.manifest.prepare else self.manifest.task

    def start(self, job: Job, grant: Grant | None, port: int, setting: Setting) -> Attempt:
        trial = self.folder.trial(job.trial.id)
        if job.attempt > 1:
            earlier = trial.attempt(job.attempt - 1)
            if job.start_empty:
                trial.set_aside(trial.work, earlier)
            elif self.manifest.task.kind == "command":  # its metrics.json would pass for this attempt's
                trial.set_aside(trial.metrics_file, earlier)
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
            code=self._code(job),
            writer=self.writer,
            started=time.time(),
            host=socket.gethostname(),
            has_shared=self.manifest.prepare is not None and not job.trial.is_prepare,
            cards=[card.uuid for card in grant.cards] if grant else [],
            gpu_budget=budget,
            allocator_cap=timeline.allocator_cap,
            overrides=job.overrides,
            restart_limits=_restart_limits(timeline, grant) if self.options.restarts else {},
        )
        folder = trial.attempt(job.attempt)
        folder.create(spec)
        own, lock = attempt_variables(folder.path, port), self.lock.descriptor
        own |= wandb_variables(self.options.track, job.trial, folder)
        if spec.task.kind == "command":
            argv = command_line(self.folder, self.manifest, job)
            tree = self.processes.start_command(argv, setting.cwd, dict(setting.env) | own, folder, lock)
        else:
            tree = self.processes.start(setting, own, folder, lock)
        curves = CommandCurves(folder, spec.task.patterns) if spec.task.patterns else None
        return Attempt(job, spec, folder, tree, port, setting, Recorder(folder, timeline, spec.started), grant, curves)

    def _code(self, job: Job) -> str:
        code = sources.refreshed(
            self.folder.code(self.manifest.prepare_code if job.trial.is_prepare else self.manifest.code)
        )
        if job.inherits:
            older = self.folder.code(job.inherits)
            # Begun by one version and finished by another, so equal to neither.
            code |= {
                label: CodePart(f"{older[label].digest[:16]}+", older[label].path)
                for label in changed_parts(older, code)
            }
        return self.folder.write_code(code)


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
    limits = {"gpu": gpu, "reserved": allocator_cap(gpu)} if gpu else {}
    if ram := timeline.ram_budget or timeline.ram_capacity:
        limits["ram"] = ram
    return limits
