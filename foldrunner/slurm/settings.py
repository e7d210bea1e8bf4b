"""Checks `Slurm(...)`, the user's settings for a cluster, and converts them to and from their stored form."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from datetime import timedelta
from typing import Any

from foldrunner.core.options.checks import count, flag, public_init, spell, whole_number
from foldrunner.core.options.declaring import OptionGroup, option
from foldrunner.core.options.units import parse_duration
from foldrunner.errors import ArgumentError

OF_ONE_CALL = ("wait", "dry_run")  # neither stored, nor of use to a sweep
NAMED_OPTIONS = ("partition", "account", "qos", "constraint", "gres")
_OWN_OPTIONS = {
    "array": "trials_per_job and n_jobs shape the arrays",
    "chdir": "trials start in the caller's working directory",
    "wait": "pass Slurm(wait=...)",
    "test-only": "pass Slurm(dry_run=True)",
    "time": "pass Slurm(time=...)",
    **dict.fromkeys(("wrap", "parsable", "quiet", "help", "usage", "version"), "foldrunner needs sbatch to submit"),
}


def _text(value: object, name: str) -> str:
    if isinstance(value, bool) or not isinstance(value, (str, numbers.Real, os.PathLike)):
        raise ArgumentError(f"{spell(name, value)} must be text or a number.")
    text = str(value)
    if not text.strip() or not text.isprintable():
        raise ArgumentError(f"{spell(name, value)} must be one line of text, and not empty.")
    return text


def _time(value: object, name: str) -> str:
    if re.fullmatch(r"[\d.]+", str(value).strip()):  # sbatch reads that as minutes, and `timeout` as seconds
        raise ArgumentError(f"{spell(name, value)} needs a unit, as in '90m', '4h' or '1-12:00:00'.")
    seconds = parse_duration(value, name)
    return value if isinstance(value, str) else f"{math.ceil(seconds)}s"


def _setup_lines(value: object, name: str) -> tuple[str, ...]:
    lines = [value] if isinstance(value, str) else value
    if not isinstance(lines, Sequence) or not all(isinstance(line, str) and "\0" not in line for line in lines):
        raise ArgumentError(f"{spell(name, value)} must be a list of shell lines, as in ['module load cuda'].")
    split = tuple(part for line in lines for part in line.splitlines())
    for line in split:
        if line.lstrip().startswith("#SBATCH"):
            raise ArgumentError(f"setup has the directive {line!r}, which would be ignored there. Pass it in sbatch.")
    return split


def _option_name(given: object) -> str:
    name = str(given).removeprefix("--").replace("_", "-")
    if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
        raise ArgumentError(f"sbatch has {given!r}, which is not an option's long name, such as 'mail-type'.")
    return name


def _other_options(given: object, argument: str) -> dict[str, str | bool]:
    from foldrunner.slurm import programs  # late, since every Hydra app loads this module

    if not isinstance(given, Mapping):
        raise ArgumentError(f"{spell(argument, given)} must map options to values, as in {{'mail-type': 'END'}}.")
    options: dict[str, str | bool] = {}
    for key, value in given.items():
        name = _option_name(key)
        for own, instead in _OWN_OPTIONS.items():
            if own.startswith(name):  # sbatch accepts abbreviations
                raise ArgumentError(f"sbatch cannot set {own!r}: {instead}.")
        if value is True:
            options[name] = True
        elif value is not None and value is not False:
            options[name] = _text(value, f"sbatch[{key!r}]")
    if "signal" in options and not programs.warning_lead(str(options["signal"])):
        raise ArgumentError(
            f"sbatch['signal'] must be 'B:{programs.WARNING_SIGNAL}@SECONDS': by that a job hears of its time limit."
        )
    if "," in str(options.get("clusters", "")) or options.get("clusters") == "all":
        raise ArgumentError("sbatch['clusters'] must name one cluster, since a run's jobs depend on each other.")
    return options


@public_init
@dataclass(frozen=True)
class Slurm(OptionGroup):
    """Runs a call's trials on a SLURM cluster.

    `gpus`, `cpus` and `memory` of the call become each job's request. The run folder must be on a file system
    that the nodes share.

    Args:
        partition: Default: the cluster's.
        time: Limit per job, as in `"4h"` or `"1-12:00:00"`. A job that nears it is requeued, if its trials can go on.
        account: Passed to sbatch, like `qos` and `constraint`.
        gres: Passed to sbatch. GPUs in it, as in `"gpu:a100:1"` or `"shard:2"`, replace the request made from `gpus`.
        setup: Shell lines to run before the trials, such as `"module load cuda"`. One that fails ends the job.
        sbatch: Any other option by its long name, as in `{"mail-type": "END", "exclusive": True}`.
        trials_per_job: They run in turn, or side by side where `gpu_memory` or `gres` leaves room.
        max_requeues: How often a job may go back into the queue, after its time limit or preemption.
        wait: `False` returns once the jobs are submitted.
        dry_run: Print the scripts and submit nothing.

    Example:
        >>> run = run_folds(train, "cases.csv", groups="patient", executor=Slurm("gpu", "4h", wait=False))
    """

    partition: str | None = option(None, _text, "The partition.")
    time: str | timedelta | None = option(None, _time, "Limit per job, as in 4h or 1-12:00:00.")
    _: KW_ONLY
    account: str | None = option(None, _text, "The account to charge.")
    qos: str | None = option(None, _text, "The quality of service.")
    constraint: str | None = option(None, _text, "Features that nodes must have.")
    gres: str | None = option(None, _text, "Generic resources, as in gpu:a100:1.")
    setup: str | Sequence[str] = option((), _setup_lines, "A shell line to run before the trials.", list[str])
    sbatch: Mapping[str, Any] | None = option(
        None, _other_options, "Any other option of sbatch, as NAME=VALUE or NAME.", list[str]
    )
    trials_per_job: int = option(1, whole_number, "Trials to pack into one job.", int)
    max_requeues: int = option(5, count, "How often a job may be requeued.", int)
    wait: bool = option(True, flag, "Return once the jobs are submitted.", bool, "--detach")
    dry_run: bool = option(False, flag, "Print the scripts and submit nothing.", bool, "--dry-run")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in NAMED_OPTIONS:
            if getattr(self, name) is not None and name in (self.sbatch or {}):
                raise ArgumentError(f"{name} is given twice: by itself and in sbatch.")


def to_stored(settings: Slurm, secrets: Mapping[str, str]) -> dict[str, Any]:
    """Returns the settings to store for `resume`. `secrets` maps values to the variable names that replace them."""

    def hide(text: str) -> str:
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, f"\0{secrets[secret]}\0")
        return text

    return {name: _change_texts(value, hide) for name, value in asdict(settings).items() if name not in OF_ONE_CALL}


def from_stored(stored: dict[str, Any], changes: dict[str, Any]) -> Slurm:
    """Rebuilds stored settings, with secrets from the environment. A change to `sbatch` adds to the stored options."""

    def value_of(variable: re.Match[str]) -> str:
        if variable[1] not in os.environ:
            raise ArgumentError(
                f"The run's SLURM settings use ${variable[1]}, which is not set now. Set it and resume."
            )
        return os.environ[variable[1]]

    kept = {name: value for name, value in stored.items() if name not in changes.keys() - {"sbatch"}}
    kept = _change_texts(kept, lambda text: re.sub("\0(.*?)\0", value_of, text))
    added = {_option_name(name): value for name, value in changes.get("sbatch", {}).items()}
    return Slurm(**kept | changes | {"sbatch": (kept.get("sbatch") or {}) | added})


def _change_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {name: _change_texts(item, change) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_change_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
