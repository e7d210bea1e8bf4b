"""Lays the caller's settings over the project's modules, which a trial has imported afresh.

Objects are changed in place, so that everything which holds one sees the change, as it did for the caller.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from foldrunner.core.trial.imports import when_imported
from foldrunner.shipping.switches import set_switches

_ABSENT = object()
_SCALARS = (bool, int, float, str, bytes, type(None))


@dataclass(eq=False)
class Branch:
    """A module, class, object or dict. Each part is a branch, a pickled value, or `None` to stay the trial's own."""

    is_dict: bool
    kind: bytes | None = None  # its pickled class, to make one where the trial has none
    parts: dict[Any, Branch | bytes | None] = field(default_factory=dict)
    evident: set[Any] = field(default_factory=set)  # the keys that the program is known to have set
    derived: set[Any] = field(default_factory=set)  # those that the source makes from another module of the project
    has_all_keys: bool = False  # any other was deleted by the program


@dataclass(frozen=True)
class Settings:
    modules: dict[str, Branch]
    files: dict[str, str]  # of those modules
    switches: dict[str, Any]


class Overlayer:
    def __init__(self, content: bytes, variables: dict[str, str], unpickler: Callable[..., pickle.Unpickler]) -> None:
        self._settings: Settings = pickle.loads(content)
        self._variables = variables
        self._unpickler = unpickler
        self._done: dict[Branch, Any] = {}  # each is laid once, or a late import would undo what the task has set
        self._put_off: list[Callable[[], None]] = []
        self._is_loading = True

    @contextlib.contextmanager
    def laid_over(self) -> Iterator[None]:
        """Enter once the script has been replayed. Modules that are imported later get theirs as they load."""
        for name, value in self._variables.items():
            if name in os.environ:  # the top level may have set its first value again
                os.environ[name] = value
        set_switches(self._settings.switches)
        for name, branch in self._settings.modules.items():
            if name != "__main__":
                self._on_import(name, branch)
        yield
        if "__main__" in self._settings.modules:
            self._merge(sys.modules["__main__"], self._settings.modules["__main__"])
        self._is_loading = False
        for step in self._put_off:
            step()

    def _on_import(self, name: str, branch: Branch) -> None:
        if name in sys.modules:  # not as a hook, whose failure would be passed over
            self._merge(sys.modules[name], branch)
        else:
            when_imported(name, functools.partial(self._merge, branch=branch))

    def _merge(self, own: Any, branch: Branch) -> Any:
        if branch not in self._done:
            self._done[branch] = own
            if branch.has_all_keys:
                for key in own.keys() - branch.parts.keys():
                    del own[key]
            for key, part in branch.parts.items():
                # A module that the task imports late has to follow what the task has set by then.
                if part is not None and (self._is_loading or key not in branch.derived):
                    self._lay(own, branch, key, part)
        return self._done[branch]

    def _lay(self, owner: Any, branch: Branch, key: Any, part: Branch | bytes) -> None:
        own = (owner if branch.is_dict else vars(owner)).get(key, _ABSENT)
        try:
            value = self._value(own, part)
        except Exception:
            if self._is_loading:  # it may need a module that is only half imported
                self._put_off.append(lambda: self._lay(owner, branch, key, part))
            elif key in branch.evident:
                raise
            return
        if value is own:
            return
        if branch.is_dict:
            owner[key] = value
        elif isinstance(owner, type):
            type.__setattr__(owner, key, value)
        else:
            vars(owner)[key] = value  # also if it is frozen

    def _value(self, own: Any, part: Branch | bytes) -> Any:
        if isinstance(part, bytes):
            return _taken_over(own, self._load(part))
        if part.kind is None:  # a class that is defined here
            return self._merge(own, part) if isinstance(own, type) else own
        kind = self._load(part.kind)
        if type(own) is kind or part in self._done:
            return self._merge(own, part)
        return self._merge(kind.__new__(kind), part)

    def _load(self, content: bytes) -> Any:
        return self._unpickler(io.BytesIO(content)).load()


def _taken_over(own: Any, value: Any) -> Any:
    """`own` with the content of `value` where that can be done, or else `value`."""
    kind = type(value)
    if type(own) is not kind or own is value or callable(value):
        return value
    if kind in _SCALARS:
        return own if own == value else value
    if isinstance(value, dict) and kind.__setitem__ is not dict.__setitem__ and hasattr(value, "move_to_end"):
        own.clear()  # an ordered one keeps its order apart from the plain dict
        own.update(value)
    elif isinstance(value, (dict, set, list)):
        plain: Any = next(one for one in (dict, set, list) if isinstance(value, one))
        plain.clear(own)
        (plain.extend if plain is list else plain.update)(own, value)
    elif not is_only_its_attributes(value):
        return value
    if hasattr(value, "__dict__"):
        vars(own).clear()
        vars(own).update(vars(value))
    return own


def is_only_its_attributes(value: Any) -> bool:
    bases = type(value).__mro__[:-1]
    return hasattr(value, "__dict__") and not any(
        vars(base).get("__slots__") or "__new__" in vars(base) for base in bases
    )
