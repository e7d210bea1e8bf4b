"""Starts, opens and compares runs.

Every trial imports the script again, and with it this module. So each function imports what it needs when called.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

from foldrunner.core.options.checks import flag, public

if TYPE_CHECKING:
    import pandas as pd

    from foldrunner import Command, Run, Search, Slurm, Trial


@public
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
    params: Mapping[str, Any] | Sequence[Mapping[str, Any]] | Search | None = None,
    prepare: Callable[[Any], Any] | str | None = None,
    maximize: str | None = None,
    minimize: str | None = None,
    prune: bool | Literal["folds", "steps", "both"] = False,
    inner_cv: Any = None,
    refit: bool = False,
    test: Any = None,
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
    start_method: Literal["spawn", "forkserver"] = "spawn",
    executor: Slurm | None = None,
    progress: bool = True,
    track: str | Sequence[str] = (),
    only_folds: int | Iterable[int] | None = None,
    debug: bool = False,
) -> Run:
    """Run every config on every split, each in a fresh process. The same call again resumes.

    Args:
        task: A function of one `Trial`, `"module:function"`, or a `Command`. It returns a number, a mapping of
            names to numbers, or `None` for the values it last reported.
        data: A sequence, array, DataFrame or map-style dataset, the path of a data list, or `None`.
        cv: A number of folds, a scikit-learn splitter, (train, val) index pairs, a column name, a splits file or
            an earlier run's folder. Default: the data's own folds, else 5.
        groups: Cases of a group stay on one side. A column name, a sequence or a function of one case.
        stratify: Classes to balance across folds, given like `groups`.
        allow_leakage: Run although a case or group is on both sides of a split.
        repeats: How often to draw the folds.
        seed: Decides the folds and each `trial.seed`.
        params: A mapping whose lists form a grid, a list of mappings, or a `Search`.
        prepare: Called once with the data, in its own process. Trials get its value as `trial.shared`. It sees
            validation cases too, so fitting anything there leaks.
        maximize: The objective, the metric that chooses among configs, if higher is better.
        minimize: The objective, if lower is better.
        prune: Drop configs that are behind: by their finished `"folds"` (also `True`), by the `"steps"` that trials
            report, or `"both"`.
        inner_cv: Nested cross-validation: a number of folds or a splitter, for each split's training cases.
        refit: At the end, train the best config once on all of the data.
        test: Cases for the refit alone to be scored on, given like `data`. `True` takes those marked as test there.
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
        rerun: On resume: `"failed"`, `"none"`, `"all"`, or a list of trial ids, config ids or splits such as `"r0f1"`.
        on_change: On resume, for done trials of other code: `"refuse"`, `"rerun"` or `"keep"`.
        n_jobs: Most trials at once. Default: as many as fit on the GPUs; 1 without a GPU.
        start_method: `"forkserver"` forks each attempt from a process that has done the imports, which is quicker.
        executor: `Slurm(...)` runs the trials on a cluster. Default: this machine.
        progress: Show progress on stderr. Failures are shown either way.
        track: Any of `"tensorboard"`, `"mlflow"` and `"wandb"`, which then follow the trials.
        only_folds: Run these folds of every repeat, counted from 0, and leave the others pending for a later call.
        debug: Run `prepare` and the first trial in this process, with no limits, so that breakpoints work and an
            exception reaches the caller. The run that is returned is in a scratch folder; `out` is not touched.

    Raises:
        RunFailed: No trial is done, or `fail_fast` fired.
        FoldrunnerError: An argument or the data cannot be used. No trial has started.

    Example:
        >>> run = run_folds(train, cases, cv=5, groups="patient", params={"lr": [1e-3, 1e-4]}, gpu_memory="6GiB")
        >>> print(run.summary())
    """
    given = dict(locals())
    from foldrunner.core.options.declaring import take
    from foldrunner.core.options.run_options import Options, Policy, Scope, Splitting
    from foldrunner.core.options.selecting import Selecting, refuse_what_hinders_choosing
    from foldrunner.session.debugging import debug_first_trial
    from foldrunner.session.plan_selection import plan_selection
    from foldrunner.session.session import open_session, refuse_recursion

    refuse_recursion()
    options, policy = take(Options, given), take(Policy, given)
    plan = plan_selection(task, data, take(Splitting, given), take(Selecting, given), params, prepare)
    plan = replace(plan, only_folds=take(Scope, given).among(split.fold for split in plan.splits))
    if flag(debug, "debug"):
        return debug_first_trial(plan, task, prepare, options)
    refuse_what_hinders_choosing(plan.selection.is_tpe, bool(plan.selection.prune), executor, plan.only_folds)
    with open_session(out, options, policy, executor=executor) as session:
        session.run_plan(plan)
        return session.conclude()


@public
def load_run(path: str | os.PathLike[str]) -> Run:
    """Open a run folder, finished or not.

    Example:
        >>> load_run("runs/spleen").summary()
    """
    from foldrunner.results.run import open_run

    return open_run(path)


@public
def compare_runs(runs: Mapping[str, Run | str | os.PathLike[str]], metric: str) -> pd.DataFrame:
    """Test each pair of configs within and across runs, as `Run.compare` does. `a_run` and `b_run` name the runs.

    The runs must have the same cases and splits. Holm's adjustment covers the whole table.

    Args:
        runs: Runs or their folders, by the names that the table is to give them.
        metric: One that every run has.

    Example:
        >>> compare_runs({"ours": run, "baseline": "runs/baseline"}, "dice").query("a_run != b_run")
    """
    from foldrunner.results.run import comparison_of_runs

    return comparison_of_runs(runs, metric)
