"""Starts one attempt."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from foldrunner.options import Options
from foldrunner.plan import sources
from foldrunner.plan.command import substitute
from foldrunner.scheduler.attempt import Attempt
from foldrunner.scheduler.environment import attempt_environment
from foldrunner.scheduler.gpus import Grant
from foldrunner.scheduler.placement import allocator_cap
from foldrunner.scheduler.recorder import Recorder
from foldrunner.scheduler.recovery import Job
from foldrunner.store.folder import RunFolder
from foldrunner.store.records import AttemptSpec, CodePart, Manifest, TaskSpec, changed_parts
from foldrunner.store.timeline import Timeline
from foldrunner.system.locks import FileLock
from foldrunner.system.memory import available_bytes
from foldrunner.system.processes import ProcessTree, python_running


@dataclass
class Launcher:
    folder: RunFolder
    manifest: Manifest
    options: Options
    writer: str
    lock: FileLock

    def task(self, job: Job) -> TaskSpec:
        return self.manifest.prepare if job.trial.is_prepare and self.manifest.prepare else self.manifest.task

    def start(
        self, job: Job, grant: Grant | None, port: int, threads: Mapping[str, str], on_exit: Callable[[], None]
    ) -> Attempt:
        trial = self.folder.trial(job.trial.id)
        if job.attempt > 1:
            left_over = trial.work if job.start_empty else trial.metrics_file
            if job.start_empty or self.manifest.task.kind == "command":
                trial.set_aside(left_over, trial.attempt(job.attempt - 1))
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
            data_payload=self.manifest.data.payload if self.manifest.data else None,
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
        tree = ProcessTree(
            self._argv(job),
            cwd=spec.task.cwd,
            env=attempt_environment(os.environ, folder.path, spec.cards, port, threads),
            log=folder.log,
            result=folder.result_file,
            locks=[self.lock.descriptor, *([grant.held.lock.descriptor] if grant else [])],
            on_exit=on_exit,
        )
        return Attempt(job, spec, folder, tree, port, Recorder(folder, timeline, spec.started), grant)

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

    def _argv(self, job: Job) -> list[str]:
        task, split, data = self.task(job), job.trial.split, self.manifest.data
        if task.kind != "command":
            return python_running("foldrunner.worker.main", task.python)
        work = self.folder.trial(job.trial.id).work
        values = {
            **job.params,
            "fold": split.fold,
            "repeat": split.repeat,
            "seed": split.seed,
            "dir": work,
        }
        if data and data.case_format:
            values |= {side: self.folder.cases_file(split, side, data.case_format) for side in ("train", "val")}
        return substitute(task.argv, values)


def _restart_limits(timeline: Timeline, grant: Grant | None) -> dict[str, int]:
    free = min(filter(None, (grant.before[card.uuid].free for card in grant.cards)), default=None) if grant else None
    gpu = timeline.gpu_budget or free
    limits = {"gpu": gpu, "reserved": gpu and allocator_cap(gpu), "ram": timeline.ram_budget or timeline.ram_capacity}
    return {name: limit for name, limit in limits.items() if limit}
