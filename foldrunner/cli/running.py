"""`run` and `resume`: from words on a command line to arguments, and from a run to an exit status."""

from __future__ import annotations

import json
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import typer

from foldrunner.api import resume_run, run_folds
from foldrunner.cli.status import as_document, print_json, summary_view, terminal
from foldrunner.errors import ArgumentError, RunFailed
from foldrunner.executors.slurm.settings import NAMED_OPTIONS, Slurm, from_stored
from foldrunner.plan.command import Command
from foldrunner.results.run import Run
from foldrunner.results.snapshot import Snapshot
from foldrunner.store.folder import RunFolder

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")  # so that 007 stays text
_SLURM_OPTIONS = (*NAMED_OPTIONS, "time", "setup", "sbatch", "trials_per_job", "max_requeues", "detach", "dry_run")


def start(
    task: list[str],
    cv: str | None,
    param: list[str] | None,
    metric: list[str] | None,
    rerun: str,
    as_json: bool,
    **rest: Any,
) -> None:
    patterns = _named(metric or [], "--metric", "'dice=Dice: ([0-9.]+)'")
    sys.path.insert(0, os.getcwd())
    del sys.argv[1:]  # the plan stores these for the task, but they are ours, and --setup may hold a secret
    chosen: str | Command
    if len(task) == 1 and re.fullmatch(r"[^\s]+:[\w.]+", task[0]):
        if patterns:
            raise ArgumentError("--metric reads a command's output. A function returns its metrics instead.")
        chosen = task[0]
    else:
        chosen = Command(task, metrics=patterns)
    axes = _named(param or [], "--param", "lr=1e-3,1e-4")
    executor = _take_executor(rest)
    rest |= {
        "executor": executor,
        "cv": int(cv) if cv and re.fullmatch(r"-?\d+", cv) else cv,
        "params": {name: parse_values(text, name) for name, text in axes.items()},
        "rerun": _rerun(rerun),
        "on_oom": _ladder(rest["on_oom"]),
    }
    given = {name: value for name, value in rest.items() if value is not None}
    finish(lambda: run_folds(chosen, **given), as_json, executor)


def go_on(folder: Path, rerun: str, as_json: bool, **rest: Any) -> None:
    rest["on_oom"] = _ladder(rest["on_oom"])
    executor = _take_executor(rest, RunFolder(folder))
    finish(lambda: resume_run(folder, rerun=_rerun(rerun), executor=executor, **rest), as_json, executor)


def _take_executor(options: dict[str, Any], resumed: RunFolder | None = None) -> Slurm | None:
    """Takes SLURM's options out of `options`. A resumed run stays where it last ran, with the same settings."""
    on_slurm = options.pop("slurm")
    taken = {name: options.pop(name) for name in _SLURM_OPTIONS}
    given = {name: value for name, value in taken.items() if value is not None and value is not False and value != []}
    if on_slurm is None and resumed:
        resumed.manifest()
        on_slurm = resumed.was_last_on_slurm()
    if not on_slurm:
        for name in given:
            raise ArgumentError(f"--{name.replace('_', '-')} needs --slurm.")
        return None
    pairs = [item.partition("=") for item in given.get("sbatch", ())]
    given["sbatch"] = {name: value if equals else True for name, equals, value in pairs}
    given["wait"] = not given.pop("detach", False)
    return from_stored(resumed.submissions.settings() if resumed else {}, given)


def finish(work: Callable[[], Run], as_json: bool, executor: Slurm | None = None) -> None:
    try:
        run = work()
    except RunFailed as failure:
        print(f"Error: {failure}", file=sys.stderr)
        run = failure.run
    if executor and executor.dry_run:
        return
    snapshot = Snapshot(RunFolder(run.dir))
    is_under_way = executor and not executor.wait and snapshot.folder.has_writer()
    if as_json:
        print_json(as_document(snapshot))
    elif snapshot.metric_names:
        terminal().print(summary_view(snapshot))
    raise typer.Exit(0 if snapshot.ok or is_under_way else 1)


def _rerun(text: str) -> str | list[str]:
    return text if text in ("failed", "none", "all") else [part.strip() for part in text.split(",")]


def _ladder(steps: list[str] | None) -> list[dict[str, Any]] | None:
    ladder = [_named(_split(step, "--on-oom"), "--on-oom", "batch_size=2") for step in steps or ()]
    return [{name: _value(text, "--on-oom") for name, text in step.items()} for step in ladder] or None


def _named(items: Sequence[str], option: str, example: str) -> dict[str, str]:
    named = {}
    for item in items:
        name, equals, text = (part for part in item.partition("="))
        if not (name.strip() and equals and text):
            raise ArgumentError(f"{option} {item!r} needs a name and a value, as in {option} {example}")
        if name.strip() in named:
            raise ArgumentError(f"{option} gives {name.strip()!r} twice.")
        named[name.strip()] = text
    return named


def parse_values(text: str, name: str) -> list[Any]:
    return [_value(part, f"--param {name}") for part in _split(text, f"--param {name}")]


def _split(text: str, option: str) -> list[str]:
    """At commas, other than those inside quotes or brackets."""
    parts, depth, current = [], 0, ""
    for token in re.findall(r'"(?:\\.|[^"\\])*"|.', text + ",", re.DOTALL):
        depth += (token in ("[", "{", "(")) - (token in ("]", "}", ")"))
        if token == "," and depth == 0:
            parts.append(current.strip())
            current = ""
        else:
            current += token
    if current:
        raise ArgumentError(f"{option}: {text} has a bracket without its partner. Put that value in double quotes.")
    return parts


def _value(text: str, option: str) -> Any:
    if not text:
        raise ArgumentError(f'{option} has an empty value. Remove the extra comma, or write "" for empty text.')
    if text.lower() in _WORDS and text not in ("none", "NONE"):  # as in --param norm=none,batch
        return _WORDS[text.lower()]
    if _NUMBER.fullmatch(text) and math.isfinite(float(text)):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    if text[0] in '"[{':
        try:
            return json.loads(text)
        except ValueError:
            pass
    return text
