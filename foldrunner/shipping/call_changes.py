"""Measures which of a call's arguments, globals and captured values it changes. Those changes end with its process."""

from __future__ import annotations

import functools
import logging
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from foldrunner.core.options.checks import is_instance
from foldrunner.core.trial.generators import generator_kinds
from foldrunner.core.trial.variables import attributes_of, is_users
from foldrunner.shipping.digest import Digester
from foldrunner.shipping.load import captured_by

Globals = Mapping[str, list[str]]  # names, by their module
_MOST_PARTS = 500  # a larger dict is one value
_ABSENT = Digester().digest(None)  # a cache often starts as `None`


class Place(NamedTuple):
    """Says where a call finds a value. `scope` is a module's name, or the way to a function that carries the value."""

    scope: str
    name: str


class Change(NamedTuple):
    """One changed value, or with `key`, one changed attribute, item or column of it."""

    place: Place
    key: str | int | None
    is_new: bool  # there was nothing before
    is_in_an_array: bool  # or in a tensor or a network


def values_in_reach(call: Callable[..., Any], named: Globals) -> dict[Place, Any]:
    """Returns what a call could change. The caller and the call's process find the same places."""
    values = dict(_carried_by(call, "", set()))
    for module, names in named.items():
        known = vars(sys.modules[module]) if module in sys.modules else {}
        values |= {Place(module, name): known.get(name) for name in names}
    return values


def _carried_by(value: Any, scope: str, seen: set[int]) -> Iterator[tuple[Place, Any]]:
    value = attributes_of(value).get("_plain_function", value)  # of an isolated function, which travels without it
    if id(value) in seen:
        return
    seen.add(id(value))
    carried = {}
    if isinstance(value, functools.partial):
        carried = {"function": value.func, **{f"argument {n}": one for n, one in enumerate(value.args)}}
        carried |= value.keywords
    elif isinstance(value, types.MethodType):
        carried = {"self": value.__self__}
    elif isinstance(value, types.FunctionType) and is_users(value.__code__.co_filename):
        carried = captured_by(value)
    for name, inner in carried.items():
        yield Place(scope, name), inner
        yield from _carried_by(inner, f"{scope}/{name}", seen)


def _holds_no_result(value: Any) -> bool:
    """Tells code, generators, which travel back, and transforms, which keep only their last draw."""
    if isinstance(value, (*generator_kinds(), types.FunctionType, types.MethodType, functools.partial, logging.Logger)):
        return True
    return any(is_instance(value, "monai.transforms", kind) for kind in ("Transform", "Randomizable"))


class _StateDigester(Digester):
    def _pieces(self, value: Any) -> list[str]:
        if isinstance(value, type) or _holds_no_result(value):
            return []
        if is_instance(value, "torch.nn", "Module"):
            return [self.digest(dict(value.state_dict()))]
        return super()._pieces(value)


def _is_an_array(value: Any) -> bool:
    kinds = (("numpy", "ndarray"), ("torch", "Tensor"), ("torch.nn", "Module"), ("pandas", "Series"))
    return any(is_instance(value, *kind) for kind in kinds)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """Returns the parts that are compared one by one, or `None` for a value that is compared whole."""
    if _is_an_array(value) or _holds_no_result(value) or isinstance(value, (types.ModuleType, list, set)):
        return None
    if is_instance(value, "pandas", "DataFrame") or isinstance(value, dict):
        keys = list(value.keys())
        is_plain = len(keys) <= _MOST_PARTS and all(type(key) in (str, int) for key in keys)
        return {key: value[key] for key in keys} if is_plain else None
    if isinstance(value, type):
        return {name: part for name, part in vars(value).items() if not name.startswith("_")}
    if not type(value).__dictoffset__:
        return None
    home = type(value).__module__
    is_own = home == "__main__" or is_users(getattr(sys.modules.get(home), "__file__", None))
    return {name: part for name, part in attributes_of(value).items() if is_own or not name.startswith("_")}


class ChangeWatch:
    """Digests the values before the call, and again for `changes`."""

    def __init__(self, call: Callable[..., Any], named: Globals) -> None:
        self._read = functools.partial(values_in_reach, call, named)
        self._before = self._digests()

    def _digests(self) -> dict[tuple[Place, Any], tuple[str, int | None]]:
        """Returns each part's digest, with its id if it is an array."""
        digester, digests = _StateDigester(), {}
        for place, value in self._read().items():
            parts = _parts(value)
            is_column = is_instance(value, "pandas", "DataFrame")
            for key, part in ({None: value} if parts is None else parts).items():
                identity = id(value if is_column else part) if _is_an_array(part) else None
                digests[place, key] = digester.digest(part), identity
        return digests

    def changes(self) -> list[Change]:
        after, found = self._digests(), []
        for place, key in dict.fromkeys([*self._before, *after]):
            then, array_then = self._before.get((place, key), (_ABSENT, None))
            now, array_now = after.get((place, key), (_ABSENT, None))
            if then != now:
                found.append(Change(place, key, then == _ABSENT, array_then is not None and array_then == array_now))
        return found
