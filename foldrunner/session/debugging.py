"""Runs one trial in the foreground, in a scratch folder: for `debug=True` and `foldrunner debug`."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from foldrunner.commands.metrics import command_result
from foldrunner.commands.running import command_line
from foldrunner.core.options.run_options import Options, Policy
from foldrunner.core.run.executor import MoreWork, Outcome, Work
from foldrunner.core.run.source import Grid
from foldrunner.core.scheduler.events import Observer
from foldrunner.core.scheduler.launch import attempt_spec, base_environment
from foldrunner.core.scheduler.recovery import Job
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.folder import RunFolder, payloads_of
from foldrunner.core.store.old_formats import refuse_stored_task
from foldrunner.core.store.records import (
    ATTEMPT_VARIABLE,
    DEBUGGER_VARIABLE,
    PREPARE,
    AttemptSpec,
    Manifest,
    Result,
    Selection,
    TrialRef,
)
from foldrunner.core.store.states import TrialState, read_states
from foldrunner.core.system import link
from foldrunner.core.system.foreground import run_in_foreground
from foldrunner.core.system.interpreter import python_running
from foldrunner.core.system.locks import FileLock
from foldrunner.core.system.nvml import open_driver
from foldrunner.core.system.processes import what_killed
from foldrunner.core.system.supervisor import with_program_found
from foldrunner.errors import FolderError
from foldrunner.results.run import Run
from foldrunner.session.moving import in_its_present_place
from foldrunner.session.plan import Plan
from foldrunner.session.session import Session
from foldrunner.shipping.snapshot_file import Snapshot
from foldrunner.wiring import PARTS


def new_scratch_folder() -> RunFolder:
    return RunFolder(tempfile.mkdtemp(prefix="foldrunner-debug-"))


def debug_first_trial(plan: Plan, task: Any, prepare: Any, options: Options) -> Run:
    """Runs `prepare` and the plan's first trial in this process. `task` and `prepare` are the caller's own objects."""
    splits = [split for split in plan.splits if plan.only_folds is None or split.fold in plan.only_folds]
    first = replace(plan, configs=plan.configs[:1], splits=[replace(splits[0], stage="cv")], only_folds=None)
    first = replace(first, selection=Selection(), further_splits=[], with_test=None)
    folder, runner = new_scratch_folder(), ForegroundRunner(task, prepare)
    with folder.writing() as lock:
        session = Session(folder, lock, runner, Options(gpus=options.gpus), Policy(progress=False), (), False)
        session.run(Grid(first))
        return session.conclude()


def repeat_stored_trial(folder: RunFolder, state: TrialState, scratch: RunFolder) -> Result:
    """Repeats a stored trial from its start in `scratch`, with its latest parameters. `folder` is only read."""
    manifest, runner = folder.manifest(), ForegroundRunner()
    refuse_stored_task(manifest)
    manifest = in_its_present_place(folder, manifest, "Make the same call with debug=True.")
    with scratch.writing():
        own = copy_for_one_trial(folder, manifest, state.trial, scratch)
        if manifest.prepare and not state.trial.is_prepare:
            (prepared,) = read_states(folder, manifest, only=[PREPARE])
            if prepared.status != "done" or not prepared.folder.shared_file.exists():
                result = runner.attempt(scratch, own, Job(PREPARE, 1))
                if result.status != "done":
                    return replace(result, error=f"prepare failed: {result.error}")
        return runner.attempt(scratch, own, Job(state.trial, 1, overrides=state.result.overrides))


@dataclass
class ForegroundRunner:
    """Runs `task` and `prepare` in this process, or without them the stored ones in a child, under pdb."""

    task: Any = None
    prepare: Any = None

    @property
    def most_at_once(self) -> int | None:
        return 1

    def run(self, folder: RunFolder, lock: FileLock, work: Work, more: MoreWork, observer: Observer) -> Outcome:
        for job in work.all_jobs:
            self.attempt(folder, work.manifest, job)
        return Outcome()

    def attempt(self, folder: RunFolder, manifest: Manifest, job: Job) -> Result:
        attempt, gpus = folder.trial(job.trial.id).attempt(job.attempt), manifest.options.get("gpus")
        spec = replace(attempt_spec(manifest, job, "foreground", PARTS.loader), cards=_first_cards(gpus))
        if self.task is None:  # a stored trial needs the settings and variables of its call
            spec = replace(spec, snapshot=manifest.snapshot)
        attempt.create(spec)

        def close(result: Result) -> Result:
            seconds, digest = time.time() - spec.started, job.trial.input_digest
            result = replace(result, code=spec.code, seconds=seconds, overrides=job.overrides, input_digest=digest)
            attempt.write_result(result)
            return result

        if spec.task.kind == "command":
            return close(self._in_a_child(command_line(folder, manifest, job), attempt, spec, gpus))
        if self.task is None:
            argv = python_running("foldrunner.session.debugged", spec.task.python)
            return close(self._in_a_child(argv, attempt, spec, gpus))
        from foldrunner.session.debugged import run_here

        try:
            return close(run_here(self.prepare if job.trial.is_prepare else self.task, attempt))
        except Exception as error:
            close(Result("error", error=f"{type(error).__name__}: {error}"))
            raise

    def _in_a_child(self, argv: list[str], attempt: AttemptFolder, spec: AttemptSpec, gpus: int | None) -> Result:
        is_command = spec.task.kind == "command"
        stored = Snapshot(RunFolder(attempt.run_path).payload_file(spec.snapshot)).variables if spec.snapshot else {}
        environment = base_environment(os.environ | stored, spec.cards, gpus, {}, PARTS.watcher)
        environment[ATTEMPT_VARIABLE] = str(attempt.path)
        if self.task is None:
            environment[DEBUGGER_VARIABLE] = "1"
        if spec.task.patterns:  # its output takes a pipe to the log
            environment["PYTHONIOENCODING"] = "utf-8"
        argv = with_program_found(argv, spec.task.cwd, environment)
        try:
            status = run_in_foreground(argv, spec.task.cwd, environment, attempt.log if spec.task.patterns else None)
        except OSError as error:
            return Result("error", error=f"it could not be started: {error}")
        if is_command and status == 0:
            return command_result(attempt, spec.task.patterns)
        if killer := what_killed(status):
            return Result("crashed", error=f"it was killed by {killer}")
        return attempt.result() or Result("error", error=f"it exited with status {status}")


def _first_cards(count: int | None) -> list[str]:
    if count == 0:
        return []
    with open_driver() as driver:
        return [card.uuid for card in driver.cards[: 1 if count is None else count]]


def copy_for_one_trial(folder: RunFolder, manifest: Manifest, trial: TrialRef, scratch: RunFolder) -> Manifest:
    selection = Selection(data_with_test=manifest.selection.data_with_test)
    own = replace(manifest, configs=[], splits=[trial.split], only_folds=None, selection=selection)
    # Pickles are large and never written to, so they are linked. A command may write to its files of cases.
    pickles = [folder.payload_file(name) for name in payloads_of(manifest)]
    if not trial.is_prepare:
        own = replace(own, configs=[replace(trial.config, requested=True)])
        optional = (folder.trial(trial.id).input_file, folder.trial(PREPARE.id).shared_file)
        pickles += [path for path in optional if path.exists()]
    try:
        for path in pickles:
            link(path.resolve(strict=True), _place_in(scratch, folder, path))
        for pattern in (f"splits/{trial.split.name}.*", f"splits/{trial.split.name}-*", "code/*"):
            for path in folder.path.glob(pattern):
                shutil.copy(path, _place_in(scratch, folder, path))
    except OSError as error:
        raise FolderError(f"Cannot take {error.filename} from the run: {error.strerror}.") from None
    scratch.write_manifest(own)
    return own


def _place_in(scratch: RunFolder, folder: RunFolder, path: Path) -> Path:
    place = scratch.path / path.relative_to(folder.path)
    place.parent.mkdir(parents=True, exist_ok=True)
    return place
