"""The keys under `hydra.launcher`. Every Hydra app imports this module, so it stays light."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from foldrunner.errors import ArgumentError, suggest
from foldrunner.options import Options, flag

DEFAULT_FOLD_KEY = "fold"
_OF_SPLITS = {
    "data": None,
    "cv": None,
    "groups": None,
    "stratify": None,
    "allow_leakage": False,
    "repeats": 1,
    "seed": 0,
}
_OF_SWEEP = {"fold_key": DEFAULT_FOLD_KEY, "metric": None, "rerun": "failed", "on_change": "rerun", "progress": True}
# Those of `Slurm`, which is too slow to import here. A sweeper needs its results, so the launcher always waits.
SLURM_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("partition", "time", "account", "qos", "constraint", "gres")),
    "setup": [],
    "sbatch": {},
    "trials_per_job": 1,
    "max_requeues": 5,
}


def _defaults() -> dict[str, Any]:
    return asdict(Options()) | _OF_SPLITS | _OF_SWEEP


def launcher_node(target: str) -> dict[str, Any]:
    return {"_target_": target, "_convert_": "all", **_defaults()}


@dataclass(frozen=True)
class Settings:
    options: Options
    splitting: dict[str, Any]  # arguments of make_plan, which checks them
    fold_key: str
    metric: str | list[str] | None
    rerun: Any
    on_change: Any
    progress: bool

    @classmethod
    def parse(cls, given: dict[str, Any]) -> Settings:
        defaults = _defaults()
        for name in sorted(given.keys() - defaults.keys()):
            raise ArgumentError(f"There is no setting hydra.launcher.{name}. {suggest(name, defaults)}")
        values = defaults | given
        fold_key, metric = values["fold_key"], values["metric"]
        if not (isinstance(fold_key, str) and fold_key):
            raise ArgumentError(f"fold_key={fold_key!r} must be a key of the app's config, as in data.fold.")
        names = metric if isinstance(metric, list) else [metric]
        if metric is not None and not (names and all(isinstance(name, str) for name in names)):
            raise ArgumentError(f"metric={metric!r} must be the name of a metric, or a list of names.")
        return cls(
            Options.parse(**{name: values[name] for name in asdict(Options())}),
            {name: values[name] for name in _OF_SPLITS},
            fold_key,
            metric,
            values["rerun"],
            values["on_change"],
            flag(values["progress"], "progress"),
        )
