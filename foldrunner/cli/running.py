"""The commands that run trials: `run`, `test`, `resume`, `debug` and `demo`."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import typer

from foldrunner.api import run_folds
from foldrunner.cli.arguments import TASK_NAME, flag_of, named, parse_values
from foldrunner.cli.json_output import as_document, print_json
from foldrunner.cli.status import choose_trial
from foldrunner.commands.command import Command
from foldrunner.core.options.declaring import declared_in, take
from foldrunner.core.options.run_options import Options, Policy, Scope
from foldrunner.core.options.safe_text import printable
from foldrunner.core.options.selecting import refuse_what_hinders_choosing
from foldrunner.core.options.units import format_metrics
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import FAILED, PREPARE
from foldrunner.core.store.sets import run_of
from foldrunner.core.store.states import TrialState, read_states
from foldrunner.core.system import quoted
from foldrunner.errors import ArgumentError, FolderError, RunFailed
from foldrunner.external.call import test_sets
from foldrunner.results.publishing import publish_results
from foldrunner.results.run import Run
from foldrunner.results.terminal import terminal
from foldrunner.results.terminal.summary import summary_view
from foldrunner.results.view import RunView
from foldrunner.search.space import Search
from foldrunner.search.tpe import require_optuna
from foldrunner.session.debugging import new_scratch_folder, repeat_stored_trial
from foldrunner.session.session import open_session
from foldrunner.slurm.settings import Slurm, from_stored

_BOUND = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"(log:)?\s*({_BOUND})\s*\.\.\s*({_BOUND})")
_MEANT_AS_RANGE = re.compile(r"log:.*|[-+.\d][-+.\deE]*\.\.[-+.\deE]*")


def start(task: list[str], metrics: list[str], on_slurm: bool | None, as_json: bool, given: dict[str, Any]) -> None:
    """Runs a function or a command. `given` holds arguments of `run_folds` and of `Slurm`."""
    patterns = named(metrics, "--metric", '"dice=Dice: ([0-9.]+)"')
    _act_as_a_script()
    chosen: str | Command
    if _names_a_function(task):
        if patterns:
            raise ArgumentError("--metric reads a command's output. A function returns its metrics instead.")
        chosen = task[0]
    elif given["params"] and re.fullmatch(r"[-+.\d][-+.\de]*", task[0]):
        raise ArgumentError(f"{task[0]} belongs to no option. Join values with commas, as in --param lr=1e-3,1e-4")
    else:
        chosen = Command(task, metrics=patterns)
    executor = _take_executor(given, on_slurm, stored={})
    finish(lambda: run_folds(chosen, executor=executor, **given), as_json, executor)


def _act_as_a_script() -> None:
    sys.path.insert(0, os.getcwd())
    del sys.argv[1:]  # the plan stores these for the task, but they are ours, and --setup may hold a secret


def _names_a_function(task: list[str]) -> bool:
    return len(task) == 1 and bool(TASK_NAME.fullmatch(task[0]))


def predict_sets(path: Path, task: list[str], sets: list[str], on_slurm: bool | None, given: dict[str, Any]) -> None:
    """Predicts external sets with a function or a command. `given` holds options of `Run.test` and of `Slurm`."""
    paths = named(sets, "--set", "Oslo=oslo.csv")
    if not paths:
        raise ArgumentError("Name one or more sets, as in --set Oslo=oslo.csv")
    _act_as_a_script()
    predict = task[0] if _names_a_function(task) else Command(task)
    executor = _take_executor(given, on_slurm, stored={})
    try:
        is_well = test_sets(path, predict, paths, executor=executor, **given)
    except RunFailed as failure:
        print(f"Error: {failure}", file=sys.stderr)
        is_well = False
    raise typer.Exit(0 if is_well else 1)


def resume_run(path: Path, on_slurm: bool | None, as_json: bool, given: dict[str, Any]) -> None:
    """Resumes with the task and data that the folder holds. What is not `given` stays as it was, the executor too."""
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
            if tested := run_of(folder):  # its report shows this set
                publish_results(RunView(tested))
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
    """Does the work, prints the run's table, and exits with its status."""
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


def read_params(axes: Sequence[str], count: int | None, sampler: Any) -> dict[str, Any] | Search:
    """Turns `--param`, `--search` and `--sampler` into a grid or a `Search`."""
    texts = named(axes, "--param", "lr=1e-3,1e-4")
    if count is None:
        if sampler is not None:
            raise ArgumentError("--sampler needs --search, with the number of configs.")
        return {name: parse_values(text, name) for name, text in texts.items()}
    if not texts:
        raise ArgumentError("--search needs something to vary, as in --param lr=log:1e-5..1e-2")
    space = {name: _dimension(name, text.strip()) for name, text in texts.items()}
    return Search(space, count, sampler=sampler or "random")


def _dimension(name: str, text: str) -> Any:
    """Reads one `--param` of a search: a range, or a list of values."""
    found = _RANGE.fullmatch(text)
    if found is None:
        if any(_MEANT_AS_RANGE.fullmatch(part.strip()) for part in text.split(",")):
            raise ArgumentError(
                f"--param {name}={text} is not one range, as 0..0.5, 3..5 and log:1e-5..1e-2 are. "
                "If it is text, put it in double quotes."
            )
        return parse_values(text, name)
    is_log, low, high = bool(found[1]), float(found[2]), float(found[3])
    if not (low < high and math.isfinite(high - low)) or (is_log and low <= 0):
        raise ArgumentError(f"--param {name}={text} needs the lower bound first{', and above 0' if is_log else ''}.")
    if not is_log and all(bound.lstrip("+-").isdigit() for bound in (found[2], found[3])):
        return range(int(found[2]), int(found[3]) + 1)
    from scipy import stats

    return stats.loguniform(low, high) if is_log else stats.uniform(low, high - low)


def debug_trial(path: Path, wanted: str | None) -> None:
    folder = RunFolder(path)
    state = _trial_to_debug(folder, wanted)
    scratch = new_scratch_folder()
    print(printable(f"Repeating {state.trial.describe()} in {scratch.path}"), file=sys.stderr)
    result = repeat_stored_trial(folder, state, scratch)
    if result.status != "done":
        print(printable(f"It ended as {result.status}: {result.error}"), file=sys.stderr)
        raise typer.Exit(1)
    print(printable(f"It is done, and the run stays as it was. {format_metrics(result.metrics)}"), file=sys.stderr)


def _trial_to_debug(folder: RunFolder, wanted: str | None) -> TrialState:
    manifest = folder.manifest()
    trials = [PREPARE, *manifest.trials()] if manifest.prepare else manifest.trials()
    states = read_states(folder, manifest, only=trials)
    if wanted is None and not any(state.status in FAILED for state in states):
        raise ArgumentError(
            f"No trial of {folder.path} has failed. Name the one to repeat, as in: "
            f"foldrunner debug {quoted(folder.path)} {trials[-1].id}"
        )
    return choose_trial(states, wanted)


def run_demo(out: Path | None, gpu_memory: str | None) -> Run:
    """Runs the demo. Its task goes by name, so that this process imports neither torch nor MONAI."""
    from foldrunner.demo.volumes import write_volumes

    folder = (out.absolute().parent if out else Path("runs").absolute()) / "foldrunner-demo-volumes"
    try:
        cases = write_volumes(folder)
    except OSError as error:
        raise FolderError(f"Cannot write the demo's volumes to {folder}: {error.strerror}.") from None
    return run_folds(
        "foldrunner.demo.training:train",
        cases,
        cv=3,
        groups="patient",
        params={"lr": [1e-2, 1e-3], "epochs": 20},
        gpu_memory=gpu_memory,
        n_jobs=2,
        out=out,
    )
