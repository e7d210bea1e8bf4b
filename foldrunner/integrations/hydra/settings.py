"""Declares and checks the keys under `hydra.launcher`. Every Hydra app imports this module, so it stays light."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from foldrunner.core.options.checks import spell
from foldrunner.core.options.declaring import declared_in, refuse_unknown, take
from foldrunner.core.options.run_options import Options, Policy, Splitting
from foldrunner.errors import ArgumentError
from foldrunner.slurm.settings import OF_ONE_CALL, Slurm

DEFAULT_FOLD_KEY = "fold"
_PREFIX = "hydra.launcher."


def launcher_defaults(*, on_slurm: bool) -> dict[str, Any]:
    declared = declared_in(Options, Splitting, Policy)
    if on_slurm:
        declared |= declared_in(Slurm)
    defaults: dict[str, Any] = {
        name: [] if option.default == () else option.default for name, option in declared.items()
    }
    defaults |= {"data": None, "fold_key": DEFAULT_FOLD_KEY, "metric": None, "on_change": "rerun"}
    if on_slurm:
        defaults["sbatch"] = {}  # so that an override can add to it
    return {name: default for name, default in defaults.items() if name not in OF_ONE_CALL}


def as_key(name: str, value: str | None) -> str | None:
    """Spells an option as its key in Hydra's config, or returns `None` if it has no key."""
    if name != "out" and name not in launcher_defaults(on_slurm=True):
        return None
    key = "hydra.sweep.dir" if name == "out" else _PREFIX + name
    return key if value is None else f"{key}={value}"


@dataclass(frozen=True)
class Settings:
    options: Options
    splitting: Splitting
    policy: Policy
    executor: Slurm | None
    data: Any
    fold_key: str
    metric: str | list[str] | None

    @classmethod
    def parse(cls, given: dict[str, Any], *, on_slurm: bool) -> Settings:
        defaults = launcher_defaults(on_slurm=on_slurm)
        refuse_unknown(given, defaults, prefix=_PREFIX)
        values = defaults | given
        fold_key, metric = values["fold_key"], values["metric"]
        if not (isinstance(fold_key, str) and fold_key):
            raise ArgumentError(f"{spell('fold_key', fold_key)} must be a key of the app's config, as in data.fold.")
        names = metric if isinstance(metric, list) else [metric]
        if metric is not None and not (names and all(isinstance(name, str) for name in names)):
            raise ArgumentError(f"{spell('metric', metric)} must be the name of a metric, or a list of names.")
        executor = take(Slurm, values) if on_slurm else None
        return cls(take(Options, values), take(Splitting, values), take(Policy, values), executor, **values)
