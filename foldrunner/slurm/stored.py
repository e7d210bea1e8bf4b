"""A call's `Slurm(...)` in the run folder, for `resume`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from foldrunner.errors import ArgumentError
from foldrunner.shipping.digest import secrets_in_environment
from foldrunner.slurm.settings import OF_ONE_CALL, Slurm, option_name


def to_stored(settings: Slurm) -> dict[str, Any]:
    """The value of a secret variable is stored as that variable's name."""

    def hide(text: str) -> str:
        for secret, name in sorted(secrets_in_environment().items(), key=lambda pair: -len(pair[0])):
            text = text.replace(secret, f"\0{name}\0")
        return text

    return _with_texts({name: value for name, value in asdict(settings).items() if name not in OF_ONE_CALL}, hide)


def from_stored(stored: dict[str, Any], changes: dict[str, Any]) -> Slurm:
    def value_of(variable: re.Match[str]) -> str:
        if variable[1] not in os.environ:
            raise ArgumentError(
                f"The run's SLURM settings use ${variable[1]}, which is not set now. Set it and resume."
            )
        return os.environ[variable[1]]

    kept = {name: value for name, value in stored.items() if name not in changes.keys() - {"sbatch"}}
    kept = _with_texts(kept, lambda text: re.sub("\0(.*?)\0", value_of, text))
    added = {option_name(name): value for name, value in changes.get("sbatch", {}).items()}
    merged: dict[str, Any] = {**kept, **changes, "sbatch": (kept.get("sbatch") or {}) | added}
    return Slurm(**merged)


def _with_texts(values: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    def changed(value: Any) -> Any:
        if isinstance(value, dict):
            return _with_texts(value, change)
        if isinstance(value, (list, tuple)):
            return [changed(item) for item in value]
        return change(value) if isinstance(value, str) else value

    return {name: changed(value) for name, value in values.items()}
