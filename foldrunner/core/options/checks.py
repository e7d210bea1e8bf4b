"""Checks of single values, shared by all front ends so that each refuses the same values in the same words.

Each takes the value and its name, and gives it in a plain form or says what is wrong. Messages name an option
as the user would type it: as an argument, a flag or a Hydra key.
"""

from __future__ import annotations

import contextlib
import math
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from foldrunner.errors import ArgumentError

Check = Callable[[Any, str], Any]
# Takes an argument's name, and its value as text or `None`. Gives `None` for an argument that it does not know.
Speller = Callable[[str, str | None], str | None]

_NAME_ALONE = object()
_spellers: list[Speller] = []


def spell(name: str, value: object = _NAME_ALONE, show: Callable[[object], str] = repr) -> str:
    """Names an option as the user would type it: `spell("gpus", 0)` is `gpus=0` or `--gpus 0`."""
    text = None if value is _NAME_ALONE else show(value)
    if _spellers and (spelling := _spellers[-1](name, text)):
        return spelling
    return name if text is None else f"{name}={text}"


@contextlib.contextmanager
def spelled_by(speller: Speller) -> Iterator[None]:
    _spellers.append(speller)
    try:
        yield
    finally:
        _spellers.pop()


def is_instance(value: Any, module: str, name: str) -> bool:
    """Checks a value's class without importing its module: if nobody has, no value is of that class."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def whole_number(value: object, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{spell(name, value)} must be a whole number, {least} or more.")
    return int(value)


def count(value: object, name: str) -> int:
    return whole_number(value, name, least=0)


def choice(value: object, name: str, allowed: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ArgumentError(f"{spell(name, value)} must be one of {', '.join(map(repr, allowed))}.")
    return value


def one_of(*allowed: str) -> Check:
    return lambda value, name: choice(value, name, allowed)


def flag(value: object, name: str) -> bool:
    if value not in (True, False):
        raise ArgumentError(f"{spell(name, value)} must be True or False.")
    return bool(value)


def plain_json(value: Any, where: str) -> Any:
    """Returns the value in Python's own types, if JSON can hold it: parameters are stored and hashed as JSON."""
    if is_instance(value, "numpy", "generic") or is_instance(value, "numpy", "ndarray"):
        value = value.tolist()
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise ArgumentError(f"{where} has the key {key!r}, but keys must be text.")
        return {key: plain_json(item, f"{where}[{key!r}]") for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [plain_json(item, where) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    raise ArgumentError(
        f"{where} is {value!r}, which JSON cannot hold. Pass a name or a number, and build the object in the task."
    )


MAX_TRIALS = 100_000


def limit_trials(configs: int, splits: int) -> None:
    if configs * splits > MAX_TRIALS:
        raise ArgumentError(
            f"{configs:,} configs times {splits:,} splits is over the limit of {MAX_TRIALS:,} trials. "
            "Use a smaller grid, or several runs."
        )
