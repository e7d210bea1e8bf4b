"""Measures what each variable of the task holds, without running any of its code.

A property or an overridden `__len__` could change the training, so objects are read through their base types.
"""

from __future__ import annotations

import contextlib
import dis
import inspect
import itertools
import os
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from foldrunner.store.timeline import MemoryKind
from foldrunner.worker.leaks.buffers import buffer_of, is_tensor

# The training waits for a census, so each part of it is bounded.
_MOST_OBJECTS = 200_000
_MOST_PER_VARIABLE = 20_000
_MOST_NODES = 200_000
_MOST_DEPTH = 10
_MOST_NAMES = 100  # a larger mapping is data, not a namespace
_SAMPLE = 200  # items of a container, which stand for the rest
_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray})
_SEQUENCES: tuple[Any, ...] = (list, tuple, deque, set, frozenset)


class Place(NamedTuple):
    function: str | None  # None for a global
    file: str
    path: tuple[str, ...]

    def __str__(self) -> str:
        name, file = "".join(self.path), self.file.removeprefix(os.getcwd() + os.sep)
        return f"`{name}` in {self.function}() in {file}" if self.function else f"the global `{name}` in {file}"

    def is_within(self, other: Place) -> bool:
        in_same_scope = self.function == other.function and self.file == other.file
        return in_same_scope and self.path[: len(other.path)] == other.path


@dataclass
class Holding:
    host: int = 0
    gpu: int = 0
    nodes: int = 0  # of autograd graphs
    items: int = 0

    def size(self, kind: MemoryKind) -> int:
        return self.gpu if kind == "GPU" else self.host

    def add(self, part: Holding, weight: float = 1) -> None:
        self.host += round(part.host * weight)
        self.gpu += round(part.gpu * weight)
        self.nodes += round(part.nodes * weight)

    def __sub__(self, earlier: Holding) -> Holding:
        return Holding(self.host - earlier.host, self.gpu - earlier.gpu, self.nodes - earlier.nodes)


Census = dict[Place, Holding]


def take_census(frames: Sequence[types.FrameType]) -> Census:
    """`frames` go from the outermost in. An object counts once, for the first variable that leads to it."""
    walk = _Walk()
    for place, value in variables_of(frames):
        walk.variable(place, value)
    return walk.census


def variables_of(frames: Sequence[types.FrameType]) -> Iterator[tuple[Place, Any]]:
    libraries = (_PACKAGE, "<frozen", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))

    def is_users(file: object) -> bool:
        return isinstance(file, str) and not file.startswith(libraries) and "-packages" not in file

    users_frames = [frame for frame in frames if is_users(frame.f_code.co_filename)]
    namespaces = {id(frame.f_globals): (frame.f_code.co_filename, frame.f_globals) for frame in users_frames}
    for module in list(sys.modules.values()):
        names = attributes_of(module)
        if is_users(names.get("__file__")):
            namespaces.setdefault(id(names), (names["__file__"], names))
    yield from _locals(users_frames)
    for file, names in namespaces.values():
        for name, value in list(names.items()):
            is_imported_class = issubclass(type(value), type) and value.__module__ != names.get("__name__")
            if not name.startswith("__") and not is_imported_class:
                yield Place(None, file, (name,)), value
    yield from _locals(
        frame for frame in frames if frame not in users_frames and not frame.f_code.co_filename.startswith(_PACKAGE)
    )


def _locals(frames: Iterable[types.FrameType]) -> Iterator[tuple[Place, Any]]:
    for frame in frames:
        code = frame.f_code
        # Before 3.13, reading f_locals refills the very dict that locals() gave the task, and leaves it filled.
        is_snapshot = sys.version_info < (3, 13)
        if not code.co_flags & inspect.CO_OPTIMIZED or (is_snapshot and _shares_its_locals(code)):
            continue
        names = frame.f_locals
        variables = list(names.items())
        if is_snapshot:
            names.clear()  # or it would keep this step's batch alive
        for name, value in variables:
            yield Place(code.co_name, code.co_filename, (name,)), value


def _shares_its_locals(code: types.CodeType) -> bool:
    """Whether it uses locals(), exec() or a bare vars(). `vars(args)` and `model.exec` are harmless."""
    if {"locals", "exec", "vars"}.isdisjoint(code.co_names):
        return False
    for instruction, following in itertools.pairwise(dis.get_instructions(code)):
        if instruction.opname != "LOAD_GLOBAL":
            continue
        if instruction.argval in ("locals", "exec") or (instruction.argval == "vars" and "CALL" in following.opname):
            return True
    return False


class _Walk:
    def __init__(self) -> None:
        self.census: Census = {}
        self._seen: dict[int, Any] = {}  # holds them, so that no id is reused
        self._buffers: set[int] = set()
        self._nodes: set[Any] = set()
        self._stop_at = 0

    def variable(self, place: Place, value: Any) -> None:
        self._stop_at = min(_MOST_OBJECTS, len(self._seen) + _MOST_PER_VARIABLE)
        if place not in self.census:
            self._measure(value, place, 0)

    def _measure(self, value: Any, place: Place | None, depth: int) -> Holding:
        if id(value) in self._seen or depth > _MOST_DEPTH or len(self._seen) >= self._stop_at:
            return Holding()
        self._seen[id(value)] = value
        holding = Holding()
        if type(value) in _ATOMS:
            holding.host = sys.getsizeof(value)
        else:
            with contextlib.suppress(Exception):  # such as a sparse tensor, or a dict that another thread changes
                self._look_inside(value, holding, place, depth + 1)
        if place:
            self.census[place] = holding
        return holding

    def _look_inside(self, value: Any, holding: Holding, place: Place | None, depth: int) -> None:
        cls = type(value)
        if buffer := buffer_of(value):
            if buffer.address not in self._buffers:
                self._buffers.add(buffer.address)
                holding.add(Holding(gpu=buffer.size) if buffer.memory == "GPU" else Holding(host=buffer.size))
            if is_tensor(value):
                holding.nodes = self._count_nodes(value.grad_fn)
            return
        if issubclass(cls, types.ModuleType) or cls.__module__.startswith("foldrunner."):
            return
        named = [(f".{name}", part) for name, part in _parts(value, is_variable=depth == 1)]
        if issubclass(cls, dict):
            holding.host, holding.items = dict.__sizeof__(value), dict.__len__(value)
            if holding.items <= _MOST_NAMES and all(type(key) is str for key in dict.keys(value)):
                named += [(f"[{key!r}]", part) for key, part in dict.items(value)]
            else:
                self._sample(dict.values(value), holding, depth)
        elif base := next((base for base in _SEQUENCES if issubclass(cls, base)), None):
            holding.host, holding.items = base.__sizeof__(value), base.__len__(value)
            self._sample(base.__iter__(value), holding, depth)
        for name, part in named:
            inner = Place(place.function, place.file, (*place.path, name)) if place else None
            holding.add(self._measure(part, inner, depth))

    def _sample(self, items: Iterable[Any], holding: Holding, depth: int) -> None:
        sample = list(itertools.islice(items, 0, None, 1 + holding.items // _SAMPLE))
        total, measured = Holding(), 0
        for item in sample:
            if len(self._seen) >= self._stop_at:
                break
            total.add(self._measure(item, None, depth))
            measured += 1
        holding.add(total, holding.items / max(measured, 1))

    def _count_nodes(self, root: Any) -> int:
        before, waiting = len(self._nodes), [root]
        while waiting and len(self._nodes) < _MOST_NODES:
            node = waiting.pop()
            if node is not None and node not in self._nodes:
                self._nodes.add(node)
                waiting += [following for following, _ in node.next_functions]
        return len(self._nodes) - before


def attributes_of(value: Any) -> dict[str, Any]:
    try:
        names = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return names if type(names) is dict else {}


def _parts(value: Any, *, is_variable: bool) -> Iterator[tuple[str, Any]]:
    cls = type(value)
    if issubclass(cls, type):
        if is_variable:
            yield from ((name, part) for name, part in list(vars(value).items()) if not name.startswith("__"))
        return
    yield from list(attributes_of(value).items())
    if cls is types.FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                yield name, cell.cell_contents
        yield "__defaults__", value.__defaults__
    for base in cls.__mro__:
        if "__slots__" not in vars(base):
            continue
        for name, slot in vars(base).items():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    yield name, slot.__get__(value)
