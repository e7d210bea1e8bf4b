"""The options that all front ends share. Those of SLURM are in `slurm/settings.py`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foldrunner.core.options.checks import choice, count, flag, one_of, plain_json, spell, whole_number
from foldrunner.core.options.declaring import OptionGroup, option
from foldrunner.core.options.units import parse_duration, parse_size
from foldrunner.errors import ArgumentError, listing

AUTO = "auto"
RERUN_WORDS = ("failed", "none", "all")
TRACKERS = ("tensorboard", "mlflow", "wandb")


def _seed(value: object, name: str) -> int:
    seed = count(value, name)
    if seed >= 2**32:  # NumPy's RandomState, which draws the folds, takes no more
        raise ArgumentError(f"{spell(name, seed)} must be under 2**32.")
    return seed


@dataclass(frozen=True)
class Splitting(OptionGroup):
    """How the data is divided. A run keeps its splits for good."""

    cv: Any = option(None, None, "A number of folds, a column of the data, a splits file or a run's folder.")
    groups: Any = option(None, None, "The column whose cases stay together.")
    stratify: Any = option(None, None, "The column to balance across folds.")
    allow_leakage: bool = option(False, flag, "Accept cases on both sides of a split.", bool, "--allow-leakage")
    repeats: int = option(1, whole_number, "How often to draw the folds.", int)
    seed: int = option(0, _seed, "Decides the folds and each trial's seed.", int)


def _gpu_memory(value: object, name: str) -> int | str:
    """Checks a budget: bytes, a share such as "50%", or "auto"."""
    text = str(value).strip().lower()
    if text == AUTO:
        return AUTO
    if not text.endswith("%"):
        return parse_size(value, name)
    try:
        percent = float(text[:-1])
    except ValueError:
        percent = 0
    if not 0 < percent <= 100:
        raise ArgumentError(f"{spell(name, value)} must be a share above 0% and at most 100%.")
    return f"{percent:g}%"


def _on_oom(value: object, name: str) -> list[dict[str, Any]]:
    if not isinstance(value, Sequence) or not all(isinstance(step, Mapping) and step for step in value):
        raise ArgumentError(
            f"{spell(name, value)} must be a list of parameter changes, as in [{{'amp': True}}, {{'batch_size': 2}}]."
        )
    return [plain_json(step, spell(name)) for step in value]


def _trackers(value: object, name: str) -> tuple[str, ...]:
    names = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return tuple(dict.fromkeys(choice(one, name, TRACKERS) for one in names))


@dataclass(frozen=True)
class Options(OptionGroup):
    """How trials run. They are stored for `resume`, and are no part of a trial's identity."""

    gpus: int | None = option(None, count, "GPUs per trial. Default: 1, or 0 without a card.", int)
    gpu_memory: int | str | None = option(None, _gpu_memory, "Budget per trial and GPU: 6GiB, 50% or auto.")
    memory: int | None = option(None, parse_size, "Host memory per trial, as in 32GiB.")
    cpus: int | None = option(None, whole_number, "Threads per trial.", int)
    timeout: float | None = option(None, parse_duration, "Limit per attempt, as in 90m or 1:30:00.")
    retries: int = option(0, count, "More attempts after a failure.", int)
    on_oom: Sequence[dict[str, Any]] = option(
        (), _on_oom, "NAME=VALUE,NAME=VALUE: a step to try when out of memory.", list[str]
    )
    restarts: bool = option(True, flag, "Go on from the last checkpoint when memory runs short.", bool)
    fail_fast: bool = option(False, flag, "Stop at the first failed trial.", bool)
    n_jobs: int | None = option(None, whole_number, "Most trials at once.", int)
    start_method: str = option("spawn", one_of("spawn", "forkserver"), "spawn, or forkserver for short trials.")
    track: Sequence[str] = option((), _trackers, "tensorboard, mlflow or wandb; none for no tracker.", list[str])

    def gpu_budget(self, capacity: int) -> int | None:
        """Returns the fixed budget on a card of this capacity, if there is one."""
        if self.gpu_memory == AUTO:
            return None
        if isinstance(self.gpu_memory, str):
            return int(capacity * float(self.gpu_memory[:-1]) / 100)
        return self.gpu_memory


def _rerun(value: object, name: str) -> str | frozenset[str]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return frozenset(map(str, value))
    if value not in RERUN_WORDS:
        raise ArgumentError(f"{spell(name, value)} must be 'failed', 'none', 'all' or a list of trial ids.")
    return str(value)


@dataclass(frozen=True)
class Policy(OptionGroup):
    """What holds for one call only."""

    rerun: str | frozenset[str] = option(
        "failed", _rerun, "On resume: failed, none, all, or trials such as r0f1, with commas."
    )
    on_change: str = option(
        "refuse", one_of("refuse", "rerun", "keep"), "For done trials of other code: refuse, rerun or keep."
    )
    progress: bool = option(True, flag, "Show progress on stderr.", bool)

    def forces(self, trial_id: str) -> bool:
        """Tells whether the trial is to run again however it ended."""
        if isinstance(self.rerun, frozenset):
            return not self.rerun.isdisjoint(names_of_trial(trial_id))
        return self.rerun == "all"


def names_of_trial(trial_id: str) -> tuple[str, str, str]:
    """Returns the names that `rerun` takes for a trial: its id, its config's id and its split's name."""
    config, _, split = trial_id.partition("-")
    return trial_id, config, split


def _folds(value: object, name: str) -> list[int]:
    folds = [value]
    if isinstance(value, Iterable) and not isinstance(value, (str, bytes, Mapping)):
        folds = list(value)
    if not folds:
        raise ArgumentError(f"{spell(name)} names no fold. Leave it out to run them all.")
    return sorted({count(fold, name) for fold in folds})


@dataclass(frozen=True)
class Scope(OptionGroup):
    only_folds: list[int] | None = option(None, _folds, "Run these folds alone for now, as in 0 or 0,2.")

    def among(self, folds: Iterable[int]) -> list[int] | None:
        """Returns `only_folds`, after checking that the run has those folds."""
        known = set(folds)
        unknown = set(self.only_folds or ()) - known
        if unknown:
            raise ArgumentError(
                f"{spell('only_folds')} names fold {min(unknown)}, which the run does not have. "
                f"Its folds are {listing(map(str, sorted(known)), 10)}."
            )
        return None if set(self.only_folds or ()) == known else self.only_folds
