"""Runs one trial in the foreground, in a scratch folder: for `debug=True` and `foldrunner debug`."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from typing import Any

from foldrunner.core.options.run_options import Options, Policy
from foldrunner.core.run.source import Grid
from foldrunner.core.scheduler.recovery import Job
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.old_formats import refuse_stored_task
from foldrunner.core.store.records import PREPARE, Result, Selection
from foldrunner.core.store.scratch import copy_for_one_trial
from foldrunner.core.store.states import TrialState, read_states
from foldrunner.results.run import Run
from foldrunner.session.foreground import ForegroundRunner
from foldrunner.session.moving import in_its_present_place
from foldrunner.session.plan import Plan
from foldrunner.session.session import Session


def new_scratch_folder() -> RunFolder:
    return RunFolder(tempfile.mkdtemp(prefix="foldrunner-debug-"))


def debug_first_trial(plan: Plan, task: Any, prepare: Any, options: Options) -> Run:
    """`task` and `prepare` are the caller's own objects, from which `plan` was made."""
    splits = [split for split in plan.splits if plan.only_folds is None or split.fold in plan.only_folds]
    first = replace(plan, configs=plan.configs[:1], splits=[replace(splits[0], stage="cv")], only_folds=None)
    first = replace(first, selection=Selection(), further_splits=[], with_test=None)
    folder, runner = new_scratch_folder(), ForegroundRunner(task, prepare)
    with folder.writing() as lock:
        session = Session(folder, lock, runner, Options(gpus=options.gpus), Policy(progress=False), (), False)
        session.run(Grid(first))
        return session.conclude()


def repeat_stored_trial(folder: RunFolder, state: TrialState, scratch: RunFolder) -> Result:
    """From its start, with the parameters of its latest attempt. `folder` is only read."""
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
