"""Rebuilds the caller's `__main__` in a trial's process, and loads the task and data into it.

A task's payload is three pickles in a row: the script, the values laid over it, and the task.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import copy
import functools
import importlib
import io
import linecache
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from foldrunner.core.store import mapped
from foldrunner.core.trial.imports import when_imported
from foldrunner.shipping.switches import set_switches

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


@contextlib.contextmanager
def where_it_was_launched(script: str) -> Iterator[None]:
    """Afterwards, the working directory is again the one that the caller had at the call."""
    at_call = os.getcwd()
    as_typed = os.sep + os.path.normpath(sys.argv[0])
    launched_in = script.removesuffix(as_typed) or os.sep
    try:
        if script.endswith(as_typed) and os.path.isdir(launched_in):
            os.chdir(launched_in)
            yield
        else:  # an absolute path does not say where the script was launched, and the folder may be gone
            with retracing_steps_to(Path(at_call)):
                yield
    finally:
        os.chdir(at_call)


@contextlib.contextmanager
def retracing_steps_to(goal: Path) -> Iterator[None]:
    """The first relative step leads to the place where it must have led the caller. Any other is plain.

    So is every call after the block, which matters to a script that has `from os import chdir`.
    """
    plain_chdir = os.chdir
    is_place_known = False

    @functools.wraps(plain_chdir)
    def chdir(path: Any) -> None:
        nonlocal is_place_known
        if not is_place_known and isinstance(path, (str, bytes, os.PathLike)) and os.fspath(path):
            step = Path(os.path.normpath(os.fsdecode(path)))
            names = tuple(part for part in step.parts if part != os.pardir)
            if not names:
                return  # only upwards: the caller went there already
            for folder in (goal, *goal.parents):
                if folder.parts[-len(names) :] == names:
                    path = folder
                    break
        plain_chdir(path)
        is_place_known = True

    os.chdir = chdir
    try:
        yield
    finally:
        is_place_known = True
        if os.chdir is chdir:
            os.chdir = plain_chdir
