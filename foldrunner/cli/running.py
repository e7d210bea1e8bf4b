"""`run` and `resume`, up to their table and exit status."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

from foldrunner.api import run_folds
from foldrunner.cli.arguments import TASK_NAME, named
from foldrunner.cli.flags import flag_of
from foldrunner.cli.json_output import as_document, print_json
from foldrunner.commands.command import Command
from foldrunner.core.options.declaring import declared_in, take
from foldrunner.core.options.run_options import Options, Policy, Scope
from foldrunner.core.options.selecting import refuse_what_hinders_choosing
from foldrunner.core.store.folder import RunFolder
from foldrunner.errors import ArgumentError, RunFailed
from foldrunner.results.run import Run
from foldrunner.results.terminal import terminal
from foldrunner.results.terminal.summary import summary_view
from foldrunner.results.view import RunView
from foldrunner.search.tpe import require_optuna
from foldrunner.session.session import open_session
from foldrunner.slurm.settings import Slurm
from foldrunner.slurm.stored import from_stored


def start(task: list[str], metrics: list[str], on_slurm: bool | None, as_json: bool, given: dict[str, Any]) -> None:
    """`given` holds arguments of `run_folds` and of `Slurm`."""
    patterns = named(metrics, "--metric", "'dice=Dice: ([0-9.]+)'")
    sys.path.insert(0, os.getcwd())
    del sys.argv[1:]  # the plan stores these for the task, but they are ours, and --setup may hold a secret
    chosen: str | Command
    if len(task) == 1 and TASK_NAME.fullmatch(task[0]):
        if patterns:
            raise ArgumentError("--metric reads a command's output. A function returns its metrics instead.")
        chosen = task[0]
    elif given["params"] and re.fullmatch(r"[-+.\d][-+.\de]*", task[0]):
        raise ArgumentError(f"{task[0]} belongs to no option. Join values with commas, as in --param lr=1e-3,1e-4")
    else:
        chosen = Command(task, metrics=patterns)
    executor = _take_executor(given, on_slurm, stored={})
    finish(lambda: run_folds(chosen, executor=executor, **given), as_json, executor)


def go_on(path: Path, on_slurm: bool | None, as_json: bool, given: dict[str, Any]) -> None:
    """With the task and data that the folder holds. What is not `given` stays as it was, the executor too."""
    folder = RunFolder(path)
    manifest = folder.manifest()
    options = take(Options, manifest.options | given)
    on_slurm = folder.queue.had_the_last_call() if on_slurm is None else on_slurm
    executor = _take_executor(given, on_slurm, folder.queue.settings())
    only_folds = take(Scope, given).among(split.fold for split in manifest.splits)
    refuse_what_hinders_choosing(manifest.selection.is_tpe, bool(manifest.selection.prune), executor, only_folds)
    if manifest.selection.is_tpe:
        require_optuna()

    def resume() -> Run:
        with open_session(path, options, take(Policy, given), executor=executor) as session:
            session.resume(only_folds)
            return session.conclude()

    finish(resume, as_json, executor)


def _take_executor(given: dict[str, Any], on_slurm: bool | None, stored: dict[str, Any]) -> Slurm | None:
    """Takes SLURM's options out of `given`."""
    declared = declared_in(Slurm)
    changes = {name: given.pop(name) for name in declared if name in given}
    if on_slurm:
        return from_stored(stored, changes)
    if changes:
        name = next(iter(changes))
        raise ArgumentError(f"{flag_of(name, declared[name])} needs --slurm.")
    return None


def finish(work: Callable[[], Run], as_json: bool, executor: Slurm | None = None) -> None:
    has_failed = False
    try:
        run = work()
    except RunFailed as failure:
        print(f"Error: {failure}", file=sys.stderr)
        run, has_failed = failure.run, True
    if executor and executor.dry_run:
        return
    view = RunView(RunFolder(run.dir))
    is_under_way = executor and not executor.wait and view.folder.has_writer()
    if as_json:
        print_json(as_document(view))
    elif view.metric_names:
        terminal().print(summary_view(view))
    is_well = (view.ok or is_under_way) and not has_failed
    raise typer.Exit(0 if is_well else 1)
