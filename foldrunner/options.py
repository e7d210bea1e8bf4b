"""The options that say how trials run. None of them is part of a trial's identity."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from foldrunner.errors import ArgumentError, suggest
from foldrunner.units import parse_duration, parse_size

AUTO = "auto"


@dataclass(frozen=True)
class Options:
    """Checked options. `parse` also accepts the fields of a stored one."""

    gpus: int | None = None
    gpu_memory: int | str | None = None  # bytes, "50%" or "auto"
    memory: int | None = None
    cpus: int | None = None
    timeout: float | None = None
    retries: int = 0
    on_oom: list[dict[str, Any]] = field(default_factory=list)
    restarts: bool = True
    fail_fast: bool = False
    n_jobs: int | None = None
    start_method: str = "spawn"

    @classmethod
    def parse(cls, **given: Any) -> Options:
        known = [option.name for option in fields(cls)]
        for name in given.keys() - known:
            raise ArgumentError(f"There is no option {name!r}. {suggest(name, known)}")
        return cls(**{name: _PARSERS[name](value, name) for name, value in given.items() if value is not None})

    def gpu_budget(self, capacity: int) -> int | None:
        """The fixed budget on a card of this capacity, if there is one."""
        if isinstance(self.gpu_memory, str):
            return None if self.gpu_memory == AUTO else int(capacity * float(self.gpu_memory[:-1]) / 100)
        return self.gpu_memory


def whole_number(value: object, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{name}={value!r} must be a whole number, {least} or more.")
    return int(value)


def choice(value: object, name: str, allowed: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ArgumentError(f"{name}={value!r} must be one of {', '.join(map(repr, allowed))}.")
    return value


def flag(value: object, name: str) -> bool:
    if value not in (True, False):
        raise ArgumentError(f"{name}={value!r} must be True or False.")
    return bool(value)


def _count(value: object, name: str) -> int:
    return whole_number(value, name, least=0)


def _gpu_memory(value: object, name: str) -> int | str:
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
        raise ArgumentError(f"{name}={value!r} must be a share above 0% and at most 100%.")
    return f"{percent:g}%"


def _ladder(value: object, name: str) -> list[dict[str, Any]]:
    from foldrunner.plan.configs import plain_json

    if not isinstance(value, Sequence) or not all(isinstance(step, Mapping) and step for step in value):
        raise ArgumentError(
            f"{name}={value!r} must be a list of parameter changes, as in [{{'amp': True}}, {{'batch_size': 2}}]."
        )
    return [plain_json(step, name) for step in value]


_PARSERS: dict[str, Any] = {
    "gpus": _count,
    "gpu_memory": _gpu_memory,
    "memory": parse_size,
    "cpus": whole_number,
    "timeout": parse_duration,
    "retries": _count,
    "on_oom": _ladder,
    "restarts": flag,
    "fail_fast": flag,
    "n_jobs": whole_number,
    "start_method": lambda value, name: choice(value, name, ("spawn", "forkserver")),
}
