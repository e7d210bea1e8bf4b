"""`run_folds`: plan, store, execute, return the run."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

from foldrunner import __version__
from foldrunner.errors import ArgumentError, FolderError, RunFailed, TaskError, warn
from foldrunner.executors.local import run_here
from foldrunner.options import Options, flag
from foldrunner.plan import sources
from foldrunner.plan.build import Plan, make_plan
from foldrunner.plan.command import Command
from foldrunner.progress import Progress
from foldrunner.results import caveats
from foldrunner.results.run import Run
from foldrunner.resume import Policy, Work, find_work, refuse_other_identity
from foldrunner.scheduler.gpus import GpuPool, open_pool
from foldrunner.store.folder import RunFolder, code_name
from foldrunner.store.records import ATTEMPT_VARIABLE, Manifest
from foldrunner.store.states import read_states
from foldrunner.system.locks import FileLock
from foldrunner.worker.trial import Trial


def run_folds(
    task: Callable[[Trial], Any] | str | Command,
    data: Any = None,
    *,
    cv: Any = None,
    groups: Any = None,
    stratify: Any = None,
    allow_leakage: bool = False,
    repeats: int = 1,
    seed: int = 0,
    params: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    gpus: int | None = None,
    gpu_memory: int | str | None = None,
    memory: int | str | None = None,
    cpus: int | None = None,
    timeout: float | str | timedelta | None = None,
    retries: int = 0,
    on_oom: Sequence[Mapping[str, Any]] = (),
    restarts: bool = True,
    fail_fast: bool = False,
    out: str | os.PathLike[str] | None = None,
    rerun: Literal["failed", "none", "all"] | Iterable[str] = "failed",
    on_change: Literal["refuse", "rerun", "keep"] = "refuse",
    n_jobs: int | None = None,
    progress: bool = True,
) -> Run:
    """Run every config on every split, each in a fresh process. The same call again resumes.

    Args:
        task: A function of one `Trial`, `"module:function"`, or a `Command`. It returns a number, a mapping of
            names to numbers, or `None` for the values it last reported.
        data: A sequence, array, DataFrame or map-style dataset, the path of a data list, or `None`.
        cv: A number of folds, a scikit-learn splitter, (train, val) index pairs, a column name or a splits file.
            Default: the data's own folds, else 5.
        groups: Cases of a group stay on one side. A column name, a sequence or a function of one case.
        stratify: Classes to balance across folds, given like `groups`.
        allow_leakage: Run although a case or group is on both sides of a split.
        repeats: How often to draw the folds.
        seed: Decides the folds and each `trial.seed`.
        params: A mapping whose lists form a grid, or a list of mappings.
        gpus: GPUs per trial. Default: 1, or 0 without a card.
        gpu_memory: Budget per trial and GPU: `"6GiB"`, `"50%"`, bytes or `"auto"`. Default: a card to itself.
        memory: Limit on the host memory of a trial's process tree.
        cpus: Threads per trial. Default: the cores, divided among trials that run at once.
        timeout: Limit per attempt, in seconds or as in `"2h"`.
        retries: More attempts after a failure.
        on_oom: Parameter changes to try in turn after running out of memory. Each adds to the one before.
        restarts: Go on from the last checkpoint in a fresh process when memory runs short.
        fail_fast: Stop at the first failed trial.
        out: The run folder. Default: a new one under `runs/`.
        rerun: On resume: `"failed"`, `"none"`, `"all"` or trial ids.
        on_change: On resume, for done trials of other code: `"refuse"`, `"rerun"` or `"keep"`.
        n_jobs: Most trials at once. Default: as many as fit on the GPUs; 1 without a GPU.
        progress: Show progress on stderr. Failures are shown either way.

    Raises:
        RunFailed: No trial is done, or `fail_fast` fired.
        FoldrunnerError: An argument or the data cannot be used. No trial has started.

    Example:
        >>> run = run_folds(train, cases, cv=5, groups="patient", params={"lr": [1e-3, 1e-4]}, gpu_memory="6GiB")
        >>> print(run.summary())
    """
    _refuse_recursion()
    options = Options.parse(
        gpus=gpus,
        gpu_memory=gpu_memory,
        memory=memory,
        cpus=cpus,
        timeout=timeout,
        retries=retries,
        on_oom=on_oom,
        restarts=restarts,
        fail_fast=fail_fast,
        n_jobs=n_jobs,
    )
    policy = Policy.parse(rerun, on_change)
    progress = flag(progress, "progress")
    if out is not None and not (isinstance(out, (str, os.PathLike)) and os.fspath(out)):
        raise ArgumentError(f"out={out!r} must be the path of a folder.")
    plan = make_plan(
        task,
        data,
        cv=cv,
        groups=groups,
        stratify=stratify,
        allow_leakage=allow_leakage,
        repeats=repeats,
        seed=seed,
        params=params,
    )
    with open_pool(options) as pool:
        folder = RunFolder.new_under(Path("runs")) if out is None else RunFolder(out)
        with folder.writing() as lock:
            old, new = folder.manifest() if folder.has_manifest() else None, _manifest(plan, options)
            if old:
                refuse_other_identity(folder, old, new, plan.cases)
            work = find_work(folder, old, new, plan.task.code, policy)
            return _execute(folder, lock, work, options, pool, progress, plan)


def resume_run(
    path: str | os.PathLike[str],
    *,
    rerun: Any = "failed",
    on_change: Any = "refuse",
    progress: bool = True,
    **changed: Any,
) -> Run:
    """Go on with the task and data that the folder holds, under its options unless they are `changed`."""
    _refuse_recursion()
    folder, policy = RunFolder(path), Policy.parse(rerun, on_change)
    options = Options.parse(**folder.manifest().options | {k: v for k, v in changed.items() if v is not None})
    with open_pool(options) as pool, folder.writing() as lock:
        old = folder.manifest()
        for needed in (old.task.cwd, *([] if old.task.kind == "command" else [old.task.python])):
            if not os.path.exists(needed):
                raise FolderError(
                    f"The run used {needed}, which is not there now. Resume it by making the same call again."
                )
        new = replace(old, configs=[config for config in old.configs if config.requested], options=asdict(options))
        work = find_work(folder, old, new, sources.refreshed(folder.code(old.code)), policy)
        return _execute(folder, lock, work, options, pool, progress)


def _refuse_recursion() -> None:
    if ATTEMPT_VARIABLE in os.environ:
        raise TaskError(
            "run_folds() was called inside a trial, which would start runs without end. "
            'If a module makes the call as it is imported, put it under: if __name__ == "__main__":'
        )


def _manifest(plan: Plan, options: Options) -> Manifest:
    return Manifest(
        seed=plan.seed,
        data=plan.data,
        splits=[split.info(plan.seed) for split in plan.splits],
        configs=plan.configs,
        task=plan.task.spec,
        code=code_name(plan.task.code),
        options=asdict(options),
        version=__version__,
        allow_leakage=plan.allow_leakage,
        audit=plan.audit,
    )


def _store_plan(folder: RunFolder, plan: Plan) -> None:
    if plan.task.payload and plan.task.spec.payload:
        folder.write_payload(plan.task.spec.payload, plan.task.payload)
    if not (plan.data and plan.cases and plan.task.data_payload):
        return
    folder.write_payload(plan.data.payload, plan.task.data_payload)
    for split in plan.splits:
        assert split.train is not None and split.val is not None
        info, sides = split.info(plan.seed), {"train": split.train.tolist(), "val": split.val.tolist()}
        folder.write_indices(info, **sides)
        if plan.data.case_format:
            for side, indices in sides.items():
                folder.write_cases(info, side, plan.data.case_format, plan.cases.file_content(indices))


def _execute(
    folder: RunFolder,
    lock: FileLock,
    work: Work,
    options: Options,
    pool: GpuPool | None,
    show_progress: bool,
    plan: Plan | None = None,
) -> Run:
    if not lock.supported:
        warn(f"The file system of {folder.path} has no locks, so a second run on that folder would go unnoticed.")
    try:
        if plan:
            _store_plan(folder, plan)
        manifest = replace(work.manifest, code=folder.write_code(work.code))
        folder.write_manifest(manifest)
    except OSError as error:
        raise FolderError(f"Cannot write the plan to {folder.path}: {error.strerror}.") from None

    progress = Progress(manifest, work.kept, shown=show_progress)
    progress.announce(folder.path, len(work.jobs), pool)
    stopped = run_here(folder, lock, manifest, work.jobs, work.kept, options, pool, progress)
    run = Run(folder.path)
    states = [state for state in read_states(folder, manifest, as_writer=True) if state.trial.config.requested]
    if not any(state.status == "done" for state in states):
        raise RunFailed(f"No trial is done in {folder.path}. {caveats.unfinished(states)}", run)
    if stopped and options.fail_fast and progress.failed_now:
        raise RunFailed(f"{stopped}. {caveats.unfinished(states)}", run)
    run._warn_of_caveats(as_writer=True)
    return run
