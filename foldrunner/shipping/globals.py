"""Which names of `__main__` a task reaches, how a trial gets each of them, and their digests.

A trial replays the script's top level. On top of that it gets the parent's value wherever a replay may not give
the same: the name is bound or may be changed under the guard, or it is plain data, perhaps read from a file.
"""

from __future__ import annotations

import argparse
import ast
import enum
import logging
import sys
import types
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from foldrunner.core.store.records import Code, CodePart
from foldrunner.shipping import syntax
from foldrunner.shipping.bindings import OF_THE_ENVIRONMENT, OF_THE_PLACE
from foldrunner.shipping.digest import Digester
from foldrunner.shipping.script import Script, calling_functions
from foldrunner.shipping.sources import is_project_module

_OF_EVERY_MODULE = {"__name__", "__file__", "__package__", "__spec__", "__builtins__", "__doc__"}
_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, PurePath)


def _is_plain_data(value: Any, depth: int = 0) -> bool:
    if isinstance(value, PurePath) or type(value) in _SCALARS:
        return True
    items = vars(value) if type(value) in (argparse.Namespace, types.SimpleNamespace) else value
    if type(items) is dict:
        items = [*items, *items.values()]
    return type(items) in (list, tuple, set) and depth < 20 and all(_is_plain_data(item, depth + 1) for item in items)


def _is_device(value: Any) -> bool:
    return type(value).__name__ in ("device", "str") and str(value).partition(":")[0] in ("cpu", "cuda", "mps")


def _has_state(value: Any) -> bool:
    stateless = (*_SCALARS, types.ModuleType, logging.Logger, enum.Enum)
    return not (isinstance(value, stateless) or hasattr(value, "__qualname__") or _is_device(value))


def _kind_of(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return "import"
    if isinstance(value, type):
        return "class"
    return "function" if hasattr(value, "__qualname__") else "value"


class Globals:
    def __init__(self, script: Script | None, digester: Digester, can_send: Callable[[Any], bool]) -> None:
        self.code: Code = {}
        self.rebound: dict[str, Any] = {}  # take the place of whatever a replay binds
        self.changed: dict[str, Any] = {}  # their state goes into the objects that a replay makes
        self.pinned: dict[int, dict[str, Any]] = {}  # plain data, by the line on which the script has made it
        self.followed = set(_OF_EVERY_MODULE)
        self._script = script
        self._digester = digester
        self._can_send = can_send
        self._main = vars(sys.modules["__main__"])
        self._touched: set[str] = set()
        self._stored: list[ast.expr] = []
        self._namespaces: dict[str, argparse.Namespace] = {}

    def follow(self, task_names: set[str]) -> None:
        script, names = self._script, self._digester.main_names
        if script:
            self._read_parent_only(script, task_names)
            self.code["top-level settings"] = CodePart(syntax.syntax_digest(script.settings))
            self._reach(script, script.settings)
        followed = self.followed
        while fresh := sorted((names & self._main.keys()) - followed):
            followed.update(fresh)
            for name in fresh:
                self._follow(name)
            if script and names & {"globals", "eval"}:  # as in globals()[params["model"]]
                names |= script.definitions
        if script:
            self._keep_links(script, followed - _OF_EVERY_MODULE)
        self._digest_namespaces()

    def _read_parent_only(self, script: Script, task_names: set[str]) -> None:
        parent_only = script.parent_only(task_names, calling_functions())
        self._touched = script.names_read(parent_only)
        self._stored = [effect for effect in script.effects(parent_only) if not isinstance(effect, ast.Call)]

    def _reach(self, script: Script, statements: list[ast.stmt]) -> None:
        self._digester.main_names |= script.names_read(statements)
        self._digester.main_code.append(script.compile(statements))

    def _follow(self, name: str) -> None:
        value, script = self._main[name], self._script
        pieces, by_value = [], True
        if script and script.rebuilds(name):
            makers = [node for node in script.makers(name) if not isinstance(node, (ast.Import, ast.ImportFrom))]
            self._reach(script, makers)
            pieces.append(syntax.syntax_digest(makers))
            if isinstance(value, type):
                pieces.append(self._follow_class(name, value))
            elif _has_state(value) and name in self._touched:
                if self._can_send(value):  # else those of its parts that can go with the settings
                    self.changed[name] = value
            elif _is_plain_data(value) and makers and self._is_same_everywhere(script, name):
                self.pinned.setdefault(makers[-1].end_lineno or 0, {})[name] = value
            asks_the_machine = bool(script.words(makers) & OF_THE_PLACE) and isinstance(value, (bool, int))
            by_value = not (asks_the_machine or (_is_device(value) and script.words_behind(name) & OF_THE_PLACE))
        else:
            self.rebound[name] = value
        if type(value) is argparse.Namespace:
            self._namespaces[name] = value
            return
        # A model that each trial builds anew has other weights in the parent on every call.
        self._digester.skip_weights = name not in self.rebound and name not in self.changed
        if by_value:
            pieces.append(self._digester.digest(value))
        self._digester.skip_weights = False
        self.code[f"{_kind_of(value)} {name}"] = CodePart(syntax.short_hash(*pieces))

    def _is_same_everywhere(self, script: Script, name: str) -> bool:
        """Nor if it comes from a project module, which may be edited and is then read anew."""
        words = script.words_behind(name)
        imports = syntax.modules_imported(
            [node for word in words & script.imported for node in script.makers(word)], None
        )
        return not (words & (OF_THE_PLACE | OF_THE_ENVIRONMENT) or any(map(is_project_module, imports)))

    def _follow_class(self, name: str, cls: type) -> str:
        """A class is often a bag of settings."""
        if issubclass(cls, enum.Enum) or not (cls.__module__ == "__main__" or is_project_module(cls.__module__)):
            return ""
        stored = {getattr(effect, "attr", None) for effect in self._stored if syntax.root_name(effect) == name}
        settings = {k: v for k, v in vars(cls).items() if k in stored or (k[0] != "_" and _is_plain_data(v))}
        if name not in self._touched and cls.__module__ != "__main__":
            return ""
        return self._digester.digest(settings)

    def _keep_links(self, script: Script, reached: set[str]) -> None:
        """An optimizer made from a model that is sent has to come along, or it would train the replay's weights."""
        linked = {name for name in reached if script.rebuilds(name) and _has_state(self._main[name])}
        linked = {name for name in linked if not _is_plain_data(self._main[name])}
        queue = sorted(linked & self.changed.keys())
        while queue:
            sent = queue.pop()
            for name in sorted(linked - self.changed.keys()):
                related = sent in script.words_behind(name) or name in script.words_behind(sent)
                if related and self._can_send(self._main[name]):
                    self.changed[name] = self._main[name]
                    queue.append(name)

    def _digest_namespaces(self) -> None:
        """By the attributes that are read, since `args` also holds the budget and other options that may change."""
        for name, namespace in self._namespaces.items():
            used = {one for code in self._digester.main_code for one in syntax.attributes_read(code, name)}
            for attribute, value in vars(namespace).items():
                if attribute in used or used - vars(namespace).keys():
                    self.code[f"value {name}.{attribute}"] = CodePart(self._digester.digest_attribute(attribute, value))
