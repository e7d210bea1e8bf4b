"""`Slurm(...)`: what the user asks of the cluster, checked."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from foldrunner.errors import ArgumentError, SlurmError
from foldrunner.options import Options, flag, whole_number
from foldrunner.system import slurm
from foldrunner.units import parse_duration

if TYPE_CHECKING:
    from foldrunner.executors.base import Runner

NAMED_OPTIONS = ("partition", "account", "qos", "constraint", "gres")
_OWN_OPTIONS = {
    "array": "trials_per_job and n_jobs shape the arrays",
    "chdir": "trials start in the caller's working directory",
    "wait": "pass Slurm(wait=...)",
    "test-only": "pass Slurm(dry_run=True)",
    "time": "pass Slurm(time=...)",
    **dict.fromkeys(("wrap", "parsable", "quiet", "help", "usage", "version"), "foldrunner needs sbatch to submit"),
}
_WARNING = re.compile(f"B:(?:SIG)?{slurm.WARNING_SIGNAL}@([1-9][0-9]*)")


@dataclass(frozen=True)
class Slurm:
    """Runs a call's trials on a SLURM cluster: `run_folds(..., executor=Slurm("gpu", "4h"))`.

    `gpus`, `cpus` and `memory` of the call become each job's request. The run folder must be on a file system
    that the nodes share.

    Args:
        partition: Default: the cluster's.
        time: Limit per job, as in `"4h"` or `"1-12:00:00"`. A job that nears it is requeued.
        account: Passed to sbatch, like `qos` and `constraint`.
        gres: Passed to sbatch. If it names GPUs, as in `"gpu:a100:1"`, it replaces the request made from `gpus`.
        setup: Shell lines to run before the trials, such as `"module load cuda"`. One that fails ends the job.
        sbatch: Any other option by its long name, as in `{"mail-type": "END", "exclusive": True}`.
        trials_per_job: They run in turn, or side by side where `gpu_memory` or `gres` leaves room.
        max_requeues: How often a job may go back into the queue, after its time limit or preemption.
        wait: `False` returns once the jobs are submitted.
        dry_run: Print the scripts and submit nothing.
    """

    partition: str | None = None
    time: str | timedelta | None = None
    _: KW_ONLY
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    gres: str | None = None
    setup: str | Sequence[str] = ()
    sbatch: Mapping[str, Any] | None = None
    trials_per_job: int = 1
    max_requeues: int = 5
    wait: bool = True
    dry_run: bool = False

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            **{name: _text(getattr(self, name), name) for name in NAMED_OPTIONS if getattr(self, name) is not None},
            "time": _time(self.time),
            "setup": _setup_lines(self.setup),
            "sbatch": _other_options(self.sbatch),
            "trials_per_job": whole_number(self.trials_per_job, "trials_per_job"),
            "max_requeues": whole_number(self.max_requeues, "max_requeues", least=0),
            "wait": flag(self.wait, "wait"),
            "dry_run": flag(self.dry_run, "dry_run"),
        }
        for name in checked.keys() & checked["sbatch"].keys() & set(NAMED_OPTIONS):
            raise ArgumentError(f"{name} is given twice: by itself and in sbatch.")
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @contextlib.contextmanager
    def open(self, options: Options) -> Iterator[Runner]:
        from foldrunner.executors.slurm.runner import SlurmRunner

        if not self.dry_run and slurm.sbatch_path() is None:
            raise SlurmError("There is no sbatch on the PATH. Make the call on a login node, or run without SLURM.")
        yield SlurmRunner(self, options)


def given_options(settings: Slurm) -> dict[str, Any]:
    """All sbatch options that the user set, but for the time."""
    named = {name: getattr(settings, name) for name in NAMED_OPTIONS if getattr(settings, name) is not None}
    return {**(settings.sbatch or {}), **named}


def minutes(settings: Slurm) -> int | None:
    return None if settings.time is None else math.ceil(parse_duration(settings.time, "time") / 60)


def warning_seconds(settings: Slurm) -> int:
    """How long before the time limit trials are asked to stop."""
    if given := _WARNING.fullmatch(given_options(settings).get("signal", "")):
        return int(given[1])
    limit = minutes(settings)
    return 120 if limit is None else min(300, max(20, limit * 6))


def to_stored(settings: Slurm) -> dict[str, Any]:
    """What `resume` reuses. The value of a secret variable is stored as that variable's name."""
    from foldrunner.plan.digest import secrets_in_environment

    def hide(text: str) -> str:
        for secret, name in sorted(secrets_in_environment().items(), key=lambda pair: -len(pair[0])):
            text = text.replace(secret, f"\0{name}\0")
        return text

    return _with_texts(
        {name: value for name, value in asdict(settings).items() if name not in ("wait", "dry_run")}, hide
    )


def from_stored(stored: dict[str, Any], changes: dict[str, Any]) -> Slurm:
    def value_of(variable: re.Match[str]) -> str:
        if variable[1] not in os.environ:
            raise ArgumentError(
                f"The run's SLURM settings use ${variable[1]}, which is not set now. Set it and resume."
            )
        return os.environ[variable[1]]

    kept = {name: value for name, value in stored.items() if name not in changes.keys() - {"sbatch"}}
    kept = _with_texts(kept, lambda text: re.sub("\0(.*?)\0", value_of, text))
    others = kept.get("sbatch", {}) | {_option_name(name): value for name, value in changes.get("sbatch", {}).items()}
    return Slurm(**kept | changes | {"sbatch": others})


def _with_texts(values: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    def changed(value: Any) -> Any:
        if isinstance(value, dict):
            return _with_texts(value, change)
        if isinstance(value, (list, tuple)):
            return [changed(item) for item in value]
        return change(value) if isinstance(value, str) else value

    return {name: changed(value) for name, value in values.items()}


def _text(value: object, name: str) -> str:
    if isinstance(value, bool) or not isinstance(value, (str, numbers.Real, os.PathLike)):
        raise ArgumentError(f"{name}={value!r} must be text or a number.")
    text = str(value)
    if not text.strip() or not text.isprintable():
        raise ArgumentError(f"{name}={value!r} must be one line of text, and not empty.")
    return text


def _time(value: object) -> str | None:
    if value is None:
        return None
    if re.fullmatch(r"[\d.]+", str(value).strip()):  # sbatch reads that as minutes, and `timeout` as seconds
        raise ArgumentError(f"time={value!r} needs a unit, as in '90m', '4h' or '1-12:00:00'.")
    seconds = parse_duration(value, "time")
    return value if isinstance(value, str) else f"{math.ceil(seconds)}s"


def _setup_lines(value: object) -> tuple[str, ...]:
    lines = [value] if isinstance(value, str) else () if value is None else value
    if not isinstance(lines, Sequence) or not all(isinstance(line, str) and "\0" not in line for line in lines):
        raise ArgumentError(f"setup={value!r} must be a list of shell lines, as in ['module load cuda'].")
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


def _other_options(given: object) -> dict[str, str | bool]:
    if given is not None and not isinstance(given, Mapping):
        raise ArgumentError(f"sbatch={given!r} must map options to values, as in {{'mail-type': 'END'}}.")
    options: dict[str, str | bool] = {}
    for key, value in (given or {}).items():
        name = _option_name(key)
        for own, instead in _OWN_OPTIONS.items():
            if own.startswith(name):  # sbatch accepts abbreviations
                raise ArgumentError(f"sbatch cannot set {own!r}: {instead}.")
        if value is not None and value is not False:
            options[name] = value is True or _text(value, f"sbatch[{key!r}]")
    if "signal" in options and not _WARNING.fullmatch(str(options["signal"])):
        raise ArgumentError(
            f"sbatch['signal'] must be 'B:{slurm.WARNING_SIGNAL}@SECONDS': that is how a job hears of its time limit."
        )
    if "," in str(options.get("clusters", "")) or options.get("clusters") == "all":
        raise ArgumentError("sbatch['clusters'] must name one cluster, since a run's jobs depend on each other.")
    return options
