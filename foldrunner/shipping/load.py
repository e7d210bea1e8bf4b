"""Rebuilds the caller's `__main__` in a trial's process, and loads the task and data into it.

A task's payload is three pickles in a row: the script, the values laid over it, and the task.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import copy
import importlib
import linecache
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from foldrunner.core.store import mapped
from foldrunner.shipping.chdir import where_it_was_launched
from foldrunner.shipping.overlay import Overlayer, is_only_its_attributes

replayed_names: set[str] = set()  # that the script bound in this process


@dataclass(frozen=True)
class MainModule:
    """`source` is the script as it was when the run began, or `None` where there is nothing to replay."""

    source: str | None = None
    file: str | None = None
    package: str | None = None
    cells: dict[str, list[str]] = field(default_factory=dict)  # notebook source, for tracebacks
    pinned: dict[int, dict[str, Any]] = field(default_factory=dict)  # the parent's plain data, by the line that ends it


@dataclass(frozen=True)
class Overlay:
    """What the caller's `__main__` held that a replay of the script would not give."""

    rebound: dict[str, Any]
    changed: dict[str, Any]
    class_attributes: dict[str, dict[str, Any]]  # only in payloads of release 0.1.0; now among the settings
    submodules: list[str]


class _ReplaySpec(ModuleSpec):
    """Sends processes that re-import `__main__`, such as spawned loader workers, to the `replay` module."""

    def __init__(self, package: str | None) -> None:
        super().__init__("foldrunner.shipping.replay", None)
        self._package = package or ""

    @property
    def parent(self) -> str:
        return self._package


def is_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and any(
        isinstance(node, ast.Name) and node.id == "__name__" for node in ast.walk(statement.test)
    )


class _Imported(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.copy_location(ast.Constant("__mp_main__"), node) if node.id == "__name__" else node


def _replay(script: MainModule) -> types.ModuleType:
    """Only the guard sees another name. Classes stay in `__main__`, so saved models load in the script."""
    main = types.ModuleType("__main__")
    main.__spec__ = _ReplaySpec(script.package)
    main.__package__ = script.package
    vars(main)["__builtins__"] = builtins
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    sources = dict(script.cells)
    if script.file:
        main.__file__ = script.file
    if script.file and script.source is not None:
        sources[script.file] = script.source.splitlines(keepends=True)
    for file, lines in sources.items():
        linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
    if script.file and script.source is not None:
        tree = ast.parse(script.source, script.file)
        for statement in tree.body:
            if isinstance(statement, ast.If) and is_guard(statement):
                statement.test = _Imported().visit(statement.test)
        _pin_after_makers(tree, script.pinned, vars(main))
        with where_it_was_launched(script.file):
            exec(compile(tree, script.file, "exec", dont_inherit=True), vars(main))
        del vars(main)["__pin__"]
        for values in script.pinned.values():
            _take_over(vars(main), values)
        replayed_names.update(vars(main))
    return main


def _pin_after_makers(tree: ast.Module, pinned: dict[int, dict[str, Any]], names: dict[str, Any]) -> None:
    """What the script builds from a config file must be of the file as it was when the run began."""
    names["__pin__"] = lambda line: _take_over(names, copy.deepcopy(pinned[line]))
    for index, statement in reversed(list(enumerate(tree.body))):
        if statement.end_lineno in pinned and any(isinstance(node, ast.Call) for node in ast.walk(statement)):
            call = ast.Call(ast.Name("__pin__", ast.Load()), [ast.Constant(statement.end_lineno)], [])
            tree.body.insert(index + 1, ast.fix_missing_locations(ast.copy_location(ast.Expr(call), statement)))


def _take_over(names: dict[str, Any], values: dict[str, Any], deep: bool = True) -> None:
    """In place where that can be done, so that other modules and objects that hold a value see the change too."""
    for name, value in values.items():
        own: Any = names.get(name)
        kind: Any = type(value)
        if own is value:
            continue
        if type(own) is not kind or isinstance(value, (types.ModuleType, type)):
            names[name] = value
        elif kind is dict and deep and list(own) == list(value):
            _take_over(own, value, deep=False)
        elif kind in (dict, set, list):
            own.clear()
            (own.extend if kind is list else own.update)(value)
        elif deep and is_only_its_attributes(value):
            vars(own).clear()
            vars(own).update(vars(value))
        else:
            names[name] = value


def load_task(path: Path, settings: bytes | None = None, variables: dict[str, str] | None = None) -> Callable[..., Any]:
    with open(path, "rb") as file:
        unpickler = mapped.Unpickler(file)
        main = _replay(unpickler.load())
        with (
            Overlayer(settings, variables or {}, mapped.Unpickler).laid_over() if settings else contextlib.nullcontext()
        ):
            overlay: Overlay = unpickler.load()
            for name in overlay.submodules:
                importlib.import_module(name)
            _take_over(vars(main), overlay.changed)
            vars(main).update(overlay.rebound)
            replayed_names.difference_update(overlay.rebound)
            for name, attributes in overlay.class_attributes.items():
                for attribute, value in attributes.items():
                    setattr(getattr(main, name), attribute, value)
            task: Callable[..., Any] = unpickler.load()
    return task


def new_main_function(code: types.CodeType) -> types.FunctionType:
    """A function whose globals are this process's `__main__`, as they were the caller's."""
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(sys.modules["__main__"]), closure=cells)


def fill_main_function(function: types.FunctionType, state: tuple[dict[str, Any], dict[int, Any]]) -> None:
    attributes, closure = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for index, value in closure.items():
        (function.__closure__ or ())[index].cell_contents = value
