"""Reads the code around a call: which names its loop changes, and which values it goes on to use.

It reads the bytecode of the user's frames, which a notebook and `python -c` have too.
"""

from __future__ import annotations

import dis
import functools
import re
import sys
import threading
import types
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from foldrunner.core.options.checks import is_instance
from foldrunner.core.system.project import is_users
from foldrunner.core.trial.variables import attributes_of, instructions_of, named_parts, outermost_first, steps_from
from foldrunner.shipping.functions import nested_code, words_in
from foldrunner.shipping.lost_writes import WEIGHTS, Change, Path, Use, is_a_table, is_own_class, parts_of

Instructions = Sequence[dis.Instruction]
Values = Mapping[Path, Any]  # what a task can reach
_LOADS = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")
_STORES = ("STORE_NAME", "STORE_GLOBAL", "STORE_FAST", "STORE_DEREF")
_ADDING_METHODS = {"update", "append", "extend", "insert", "add", "remove", "clear"}
_CHANGING_METHODS = {*_ADDING_METHODS, "pop", "setdefault"}


@functools.lru_cache(maxsize=256)
def _instructions(code: types.CodeType) -> Instructions:
    """Splits the instructions that, from Python 3.13, name two variables."""
    found = []
    for one in instructions_of(code):
        pair = re.findall("(?:LOAD|STORE)_FAST", one.opname)
        if len(pair) == 2:
            for opname, name in zip(pair, one.argval, strict=True):
                found.append(one._replace(opname=opname, opcode=dis.opmap[opname], argval=name))
        else:
            found.append(one)
    return found


def _takes_a_key(instruction: dis.Instruction) -> bool:
    return "SUBSCR" in instruction.opname or instruction.argrepr == "[]"  # the latter from Python 3.14


def _is_changed_by(following: Instructions, methods: set[str]) -> bool:
    """Tells whether these instructions assign to a part of the value that was just loaded, or call such a method."""
    for position, one in enumerate(following[:8]):
        if one.opname == "STORE_ATTR" or (position and one.opname == "STORE_SUBSCR"):
            return True
        if one.opname in ("LOAD_ATTR", "LOAD_METHOD") and one.argval in methods:
            return True
        is_key = one.opname.startswith("LOAD_") and any(map(_takes_a_key, following[position + 1 : position + 2]))
        if not (is_key or one.opname == "LOAD_ATTR" or _takes_a_key(one)):
            break
    return False


def _names_changed_by(instructions: Instructions) -> set[str]:
    """Returns the variables and attributes that are assigned, or changed in place."""
    names = set()
    for position, one in enumerate(instructions):
        is_loaded = one.opname.startswith((*_LOADS, "LOAD_ATTR"))
        is_changed = is_loaded and _is_changed_by(instructions[position + 1 : position + 10], _CHANGING_METHODS)
        if is_changed or one.opname.startswith((*_STORES, "STORE_ATTR")):
            names.add(one.argval)
    return names


def _users_function(value: Any) -> types.FunctionType | None:
    """Returns the user's function behind a decorator, a method or a property."""
    if isinstance(value, (staticmethod, classmethod, types.MethodType)):
        return _users_function(value.__func__)
    if isinstance(value, (property, functools.partial)):
        return _users_function(value.fget if isinstance(value, property) else value.func)
    if "__wrapped__" in attributes_of(value):
        return _users_function(value.__wrapped__)
    return value if isinstance(value, types.FunctionType) and is_users(value.__code__.co_filename) else None


def _members(kind: type) -> dict[str, Any]:
    return {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}


class OwnCode:
    """The user's code that a task may run, and how that treats each variable, attribute and key."""

    def __init__(self, task: Any, values: Values) -> None:
        self.task = _users_function(task)
        self.codes: set[types.CodeType] = set()
        by_name = defaultdict(list)  # under "" are those that run without being named
        for (scope, name), value in values.items():
            by_name["" if scope.startswith("/") else name].append(value)
            kind = value if isinstance(value, type) else type(value)
            for key, member in _members(kind).items() if is_own_class(kind) else ():
                by_name["" if key.startswith("__") else key].append(member)
        words = ["", *re.findall(r"\w+", task if isinstance(task, str) else "")]
        for word in words:  # grows as it goes
            for function in filter(None, map(_users_function, by_name.pop(word, ()))):
                self.codes.update(nested_code(function.__code__))
                words += [word for code in nested_code(function.__code__) for word in words_in(code)]
        self.caches: set[str] = set()  # it looks whether they are there
        self.settings: set[str] = set()  # it assigns them and then reads them, as in `args.lr = lr`
        self._counters: set[tuple[str, bool]] = set()  # it reads them and then assigns them, as the best score so far
        self.assigned: set[str] = set()
        for code in self.codes:
            self._read(_instructions(code))

    def _read(self, instructions: Instructions) -> None:
        accesses = defaultdict(list)  # by name, and whether it is a variable's: whether each is an assignment
        for one, following, third in zip(instructions, instructions[1:], instructions[2:], strict=False):
            if not (one.opname.endswith(("_GLOBAL", "_DEREF", "_ATTR", "LOAD_CONST")) and type(one.argval) is str):
                continue
            is_a_key = one.opname == "LOAD_CONST"
            is_assigned = following.opname == "STORE_SUBSCR" if is_a_key else "STORE" in one.opname
            accesses[one.argval, one.opname.endswith(("_GLOBAL", "_DEREF"))].append(is_assigned)
            is_a_test = following.opname == "CONTAINS_OP" or following.opname.endswith("_NONE")
            is_a_test |= following.argval is None and third.opname == "IS_OP"  # `is None` in Python 3.10
            if not is_a_key and "LOAD" in one.opname and (is_a_test or following.argval in ("get", "setdefault")):
                self.caches.add(one.argval)
        for (name, is_a_variable), are_assignments in accesses.items():
            if any(are_assignments):
                self.assigned.add(name)
            if are_assignments[0] and not all(are_assignments):
                self.settings.add(name)
            elif any(are_assignments) and not are_assignments[0]:
                self._counters.add((name, is_a_variable))

    def builds_on(self, change: Change) -> bool:
        """Tells whether another call would have started from a change, as with weights or the best score."""
        is_near = sum(key is not WEIGHTS for key in change.path) <= 3  # a variable, or a part of one
        is_counted = (change.path[-1], len(change.path) == 2) in self._counters
        return is_near and not change.is_new and (change.is_in_place or is_counted)


@dataclass(frozen=True)
class _Frame:
    """One of the user's frames, cut at the call that it is making."""

    frame: types.FrameType
    loop: Instructions  # the outermost one around the call
    next_round: Instructions  # from the call, round the loop, up to the call's own expression
    onwards: Instructions  # from the call to the end

    @classmethod
    def of(cls, frame: types.FrameType) -> _Frame:
        instructions = _instructions(frame.f_code)
        after = sum(one.offset <= frame.f_lasti for one in instructions)
        start = end = after
        for position, one in enumerate(instructions[after:], after):
            if one.opcode in (*dis.hasjrel, *dis.hasjabs) and one.argval <= frame.f_lasti:
                start, end = min(start, sum(other.offset < one.argval for other in instructions)), position + 1
        before_call = instructions[start : _start_of_expression(instructions, after)]
        return cls(frame, instructions[start:end], [*instructions[after:end], *before_call], instructions[after:])

    @property
    def locals(self) -> dict[str, Any]:
        return {} if self.frame.f_locals is self.frame.f_globals else dict(self.frame.f_locals)

    @property
    def is_a_cell(self) -> bool:
        names = self.frame.f_globals
        is_top_level = names is vars(sys.modules["__main__"]) and self.frame.f_code.co_name == "<module>"
        return is_top_level and "__file__" not in names and ("get_ipython" in names or hasattr(sys, "ps1"))


def _start_of_expression(instructions: Instructions, end: int) -> int:
    """Walks back from a call to the first instruction of its expression, which leaves one value on the stack."""
    while end < len(instructions) and instructions[end - 1].opname == "PRECALL":  # Python 3.11 may be at either
        end += 1
    values = 0
    for position in range(end - 1, -1, -1):
        values += dis.stack_effect(instructions[position].opcode, instructions[position].arg, jump=False)
        if values >= 1:
            return position
    return 0


class Callers:
    """The user's frames that have led to this call. For another thread, those of the main thread count too."""

    def __init__(self) -> None:
        frames = outermost_first(sys._getframe())
        if threading.current_thread() is not threading.main_thread():
            frames = outermost_first(sys._current_frames().get(threading.main_thread().ident or 0)) + frames
        self._frames = [_Frame.of(frame) for frame in frames if is_users(frame.f_code.co_filename)]

    def changed_in_loops(self) -> set[str]:
        return {name for frame in self._frames for name in _names_changed_by(frame.loop)}

    def name_of(self, value: Any) -> str | None:
        variables = (pair for frame in self._frames for pair in (frame.frame.f_globals | frame.locals).items())
        return next((name for name, variable in variables if variable is value and name[:1] != "_"), None)

    def uses(self, values: Values, own: OwnCode, *, only_arrays_in_cells: bool = False) -> list[Use]:
        """Lists the values that the rest of the code uses. A notebook's later cells may use any of its globals."""
        reader = _Reader(values, own)
        for frame in self._frames:
            names = frame.frame.f_globals
            local = {name: reader.local(name, value) for name, value in frame.locals.items()}
            reader.read(frame.next_round, names, local)
            reader.read(frame.onwards, names, local)
            bound_anew = {one.argval for one in (*frame.loop, *frame.onwards) if one.opname.startswith(_STORES)}
            for name, value in names.copy().items() if frame.is_a_cell else ():
                is_an_array = isinstance(value, list) or hasattr(type(value), "shape")
                is_the_shells = name.startswith("_") or name in ("In", "Out")
                if not is_the_shells and name not in bound_anew and (is_an_array or not only_arrays_in_cells):
                    reader.use_in_later_cells(name, value)
        return reader.uses()


def uses_after_the_call(task: Any, values: Values) -> list[Use]:
    """Lists what the caller of `run_folds` uses. Nobody expects the notebook's own model to come back trained."""
    return Callers().uses(values, OwnCode(task, values), only_arrays_in_cells=True)


class _Reached(NamedTuple):
    """A value that the code has got to: how the code spells it, and the ways to it in the task's process."""

    label: str
    value: Any
    paths: tuple[Path, ...] = ()


class _Reader:
    """Follows code from its variables to the task's values, also through the functions and methods that it calls."""

    def __init__(self, values: Values, own: OwnCode) -> None:
        self._values, self._own = values, own
        self._paths: dict[int, list[Path]] = defaultdict(list)  # by the id of a value, and of what it is a view of
        for path, value in values.items():
            bases = [getattr(value, link, None) for link in ("base", "_base") if hasattr(type(value), "shape")]
            for one in (value, *bases):
                if type(one) not in (int, float, str, bool, tuple, type(None)):
                    self._paths[id(one)].append(path)
        self._seen: set[tuple[types.CodeType, int]] = set()
        self._bound: frozenset[object] = frozenset()  # the globals, parts and models that the code has assigned by now
        self._is_shared = False  # the task may run the code that is being read, too
        self._found: list[tuple[Use, bool]] = []  # each with `_is_shared`
        self._whole: list[tuple[Use, bool]] = []  # those of which the code may name an attribute elsewhere
        self._words: set[Any] = set()
        self._own_state: set[str] = set()  # what shared code changes itself, such as a cache

    def uses(self) -> list[Use]:
        found = list(self._found)
        for name in self._words & self._own.assigned:
            found += [(use._replace(path=(*use.path, name)), is_shared) for use, is_shared in self._whole]
        wanted = {use for use, is_shared in found if not is_shared or self._own_state.isdisjoint(use.path[1:])}
        return sorted(wanted, key=repr)

    def local(self, name: str, value: Any) -> _Reached:
        """A captured number is known by its name alone."""
        captured = [path for path in self._values if path[1] == name and path[0].startswith("/")]
        return _Reached(name, value, tuple(path for path in captured if self._values[path] is value))

    def _global(self, label: str, names: Mapping[str, Any], name: str) -> _Reached:
        path = (names.get("__name__"), name)
        return _Reached(label, names.get(name), (path,) if path in self._values else ())

    def read(self, instructions: Instructions, names: dict[str, Any], local: Mapping[str, _Reached]) -> None:
        local, bound_before = dict(local), self._bound
        for position, one in enumerate(instructions):
            is_global = one.opname.endswith(("_NAME", "_GLOBAL"))
            following = instructions[position + 1 : position + 99]
            if isinstance(one.argval, types.CodeType):  # of a comprehension, for one
                outer = {name: local[name] for name in one.argval.co_freevars if name in local}
                if self._is_shared or one.argval not in self._own.codes:  # else the loop defines the task anew
                    self.read(_instructions(one.argval), names, outer)
            elif one.opname in ("LOAD_ATTR", "LOAD_CONST") and type(one.argval) is str:
                self._words.add(one.argval)
            elif one.opname.startswith(_STORES) and is_global:
                self._bound |= {(names.get("__name__", ""), one.argval)}
            elif one.opname.startswith(_STORES):
                local.pop(one.argval, None)
            elif not one.opname.startswith(_LOADS):
                continue
            elif is_global and (names.get("__name__"), one.argval) not in self._bound:
                self._go_on_from(self._global(one.argval, names, one.argval), following)
            elif not is_global and one.argval in local:
                self._go_on_from(local[one.argval], following)
        self._bound = bound_before

    def _go_on_from(self, reached: _Reached, following: Instructions) -> None:
        opnames = [one.opname for one in following[:2]]
        if opnames[:1] == ["STORE_ATTR"] or opnames == ["LOAD_CONST", "STORE_SUBSCR"]:
            self._bound |= {(id(reached.value), following[0].argval)}
        elif not _is_changed_by(following, _ADDING_METHODS):
            self._follow(reached, steps_from(following))

    def _read_function(self, function: types.FunctionType, holder: _Reached | None = None) -> None:
        code, was_shared = function.__code__, self._is_shared
        if function is self._own.task or (code, id(holder and holder.value)) in self._seen:
            return
        self._seen.add((code, id(holder and holder.value)))
        self._is_shared = code in self._own.codes
        if self._is_shared:
            self._own_state |= _names_changed_by(_instructions(code)) - set(code.co_varnames)
        local = {code.co_varnames[0]: holder} if holder and code.co_argcount else {}
        self.read(_instructions(code), function.__globals__, local)
        self._is_shared = was_shared

    def _follow(self, reached: _Reached, steps: Sequence[tuple[bool, Any]]) -> None:
        """Goes as far as the steps name parts, without running the user's code."""
        reached = reached._replace(paths=(*reached.paths, *self._paths.get(id(reached.value), ())))
        label, value, paths = reached
        is_item, key = steps[0] if steps else (False, "")
        step = f"[{key!r}]" if is_item else f".{key}"
        members = _members(value if isinstance(value, type) else type(value))
        if id(value) in self._bound or (id(value), key) in self._bound:
            return
        if _is_reset_by(value, key):
            self._bound |= {id(value)}
        elif isinstance(value, types.ModuleType):
            if steps and not is_item:
                self._follow(self._global(label + step, vars(value), key), steps[1:])
        elif function := _users_function(value):
            self._read_function(function)
        elif steps and not is_item and (function := _users_function(members.get(key))):
            self._read_function(function, None if isinstance(members[key], staticmethod) else reached)
        elif steps and (parts := parts_of(value)) is not None and _names_a_part(value, is_item, key, parts, members):
            self._follow(_Reached(label + step, parts.get(key), tuple((*path, key) for path in paths)), steps[1:])
        elif is_item or key not in ("shape", "dtype", "ndim", "size", "nbytes"):
            self._use_whole(reached)
            for member in members.values() if isinstance(value, type) and is_own_class(value) else ():
                if function := _users_function(member):
                    self._read_function(function)

    def _use_whole(self, reached: _Reached) -> None:
        for path in (*reached.paths, *self._paths_within(reached.value)):
            use = Use(reached.label, path, tuple(sorted(self._own.caches.difference(path))))
            self._found.append((use, self._is_shared))
            if parts_of(reached.value) is not None and not is_a_table(reached.value):
                self._whole.append((use, self._is_shared))

    def use_in_later_cells(self, name: str, value: Any) -> None:
        paths = [*self._global(name, vars(sys.modules["__main__"]), name).paths, *self._paths.get(id(value), ())]
        harmless = tuple(sorted(self._own.caches)), tuple(sorted(self._own.settings))
        for path in (*paths, *self._paths_within(value)):
            for tail in ((), *((attribute,) for attribute in self._own.assigned)):
                self._found.append((Use(name, path + tail, *harmless), False))

    def _paths_within(self, value: Any, depth: int = 2) -> Iterator[Path]:
        """Yields the paths of the task's values that this one holds, as a dict of results holds an argument."""
        if not depth or isinstance(value, (types.ModuleType, types.FunctionType)):
            return
        for _, part in named_parts(value) if not isinstance(value, type) or is_own_class(value) else ():
            yield from self._paths.get(id(part), ())
            yield from self._paths_within(part, depth - 1)


def _is_reset_by(value: Any, method: Any) -> bool:
    if is_instance(value, "sklearn.base", "BaseEstimator"):
        return method in ("fit", "fit_transform")
    return is_instance(value, "torch.nn", "Module") and method == "load_state_dict"


def _names_a_part(holder: Any, is_item: bool, key: Any, parts: Mapping[Any, Any], members: dict[str, Any]) -> bool:
    """Tells a part, which the task may yet have to make, from a method or a property, which may read any."""
    if is_item:
        return is_a_table(holder) and type(key) in (str, int)
    if key in parts:
        return True
    if key in members:
        return not (callable(members[key]) or hasattr(members[key], "__get__"))
    return is_a_table(holder) or not (key.startswith("_") or "__getattr__" in members)
