"""Reads the code around a call: which names its loop changes, and whether it goes on to use what the call changed.

It reads the bytecode of the user's frames, which a notebook and `python -c` have too.
"""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import itertools
import sys
import threading
import types
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from foldrunner.core.trial.variables import (
    attributes_of,
    instructions_of,
    is_users,
    named_parts,
    outermost_first,
    steps_from,
)
from foldrunner.shipping.call_changes import Change
from foldrunner.shipping.observing import nested_code, words_in

Instructions = Sequence[dis.Instruction]
_LOADS = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE")
_STORES = ("STORE_NAME", "STORE_GLOBAL", "STORE_FAST", "STORE_DEREF")
_CHANGING_METHODS = {"update", "append", "extend", "insert", "pop", "add", "remove", "clear"}


def _names(instruction: dis.Instruction) -> tuple[Any, ...]:
    """From Python 3.13, one instruction may name two variables."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _loads(instruction: dis.Instruction, name: str) -> bool:
    if instruction.opname == "STORE_FAST_LOAD_FAST":
        return bool(name == instruction.argval[1])
    return instruction.opname.startswith(_LOADS) and name in _names(instruction)


def _stores(instruction: dis.Instruction, name: str) -> bool:
    if instruction.opname == "STORE_FAST_LOAD_FAST":
        return bool(name == instruction.argval[0])
    return instruction.opname.startswith(_STORES) and name in _names(instruction)


_instructions = functools.lru_cache(maxsize=256)(instructions_of)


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
        """Returns the variables and attributes that a loop around the call assigns, or changes in place."""
        names: set[str] = set()
        for loop in (frame.loop for frame in self._frames):
            for position, one in enumerate(loop):
                is_changed = one.opname.startswith(_LOADS) and _is_changed_by(loop[position + 1 :])
                if is_changed or one.opname.startswith((*_STORES, "STORE_ATTR")):
                    names.update(_names(one))
        return names

    def names_of(self, value: Any) -> list[str]:
        return [way.name for frame in self._frames for way in _variables_leading_to(value, frame.frame)]

    def later_use(self, change: Change, value: Any, called: Any, own: Sequence[types.CodeType]) -> str | None:
        """Returns the variable by which the callers go on to use a value that the call has changed.

        Args:
            called: The function that has made the change.
            own: All code that the function may run.
        """
        is_a_cache = _is_a_cache(change, own)
        passed_over = set(own) if is_a_cache else set(filter(None, [_users_code(called)]))
        for frame in reversed(self._frames):
            for way in _ways_to(change, value, frame.frame):
                use = _Use(way, frame.frame.f_globals, set(passed_over))
                label = way.name if way.holder is value or way.key is None else way.describe()
                if use.is_in(frame.next_round) or use.is_in(frame.onwards):
                    return label
                is_kept = not any(_stores(one, way.name) for one in (*frame.loop, *frame.onwards))
                is_of_a_module = isinstance(way.holder, types.ModuleType)
                is_for_later_cells = is_kept and _is_a_cell(frame.frame) and not is_of_a_module
                if is_for_later_cells and not (is_a_cache or _is_a_setting(change, own)):
                    return label
        return None


def _is_changed_by(following: Instructions) -> bool:
    """Tells whether these instructions assign to a part of the value that was just loaded, or call such a method."""
    for position, one in enumerate(following[:8]):
        if one.opname == "STORE_ATTR" or (position and one.opname == "STORE_SUBSCR"):
            return True
        if one.opname in ("LOAD_ATTR", "LOAD_METHOD") and one.argval in _CHANGING_METHODS:
            return True
        is_key = one.opname.startswith("LOAD_") and "SUBSCR" in following[min(position + 1, len(following) - 1)].opname
        if not (is_key or one.opname in ("LOAD_ATTR", "BINARY_SUBSCR")):
            break
    return False


def _is_a_cell(frame: types.FrameType) -> bool:
    is_top_level = frame.f_globals is vars(sys.modules["__main__"]) and frame.f_code.co_name == "<module>"
    return is_top_level and ("get_ipython" in frame.f_globals or hasattr(sys, "ps1"))


class _Way(NamedTuple):
    """A variable, its value, and the attribute or item of that value which matters. `None` stands for all of it."""

    name: str
    holder: Any
    key: Any
    is_global: bool

    def describe(self) -> str:
        is_an_item = isinstance(self.holder, (dict, list, tuple))
        return f"{self.name}[{self.key!r}]" if is_an_item else f"{self.name}.{self.key}"


def _ways_to(change: Change, value: Any, frame: types.FrameType) -> Iterator[_Way]:
    if change.key is not None or type(value) not in (int, float, str, bool, tuple, type(None)):
        for way in _variables_leading_to(value, frame):
            yield way._replace(key=change.key) if way.holder is value else way
        return
    # The call has bound a variable anew, so only that name leads to the change.
    scope, name = change.place
    if scope == "__main__" or scope not in sys.modules or frame.f_globals is vars(sys.modules[scope]):
        yield _Way(name, value, None, True)
        return
    for way in _variables_leading_to(sys.modules[scope], frame):
        if way.key is None:
            yield way._replace(key=name)


def _variables_leading_to(value: Any, frame: types.FrameType) -> Iterator[_Way]:
    """Yields each variable that is the value, or holds it within two steps."""
    wanted = {id(value)}
    for link in ("base", "_base"):  # of a view of an array or a tensor
        if hasattr(type(value), "shape") and getattr(value, link, None) is not None:
            wanted.add(id(getattr(value, link)))
    local = dict(frame.f_locals) if frame.f_code.co_flags & inspect.CO_OPTIMIZED else {}
    for name, variable in [*local.items(), *frame.f_globals.copy().items()]:
        if not name.isidentifier() or name.startswith("_") or name in ("In", "Out"):
            continue
        if id(variable) in wanted:
            yield _Way(name, variable, None, name not in local)
            continue
        for key, part in _parts_of(variable):
            if id(part) in wanted or any(id(inner) in wanted for _, inner in _parts_of(part)):
                yield _Way(name, variable, key, name not in local)


def _parts_of(value: Any) -> Iterator[tuple[Any, Any]]:
    if _may_hold(value) and not isinstance(value, types.FunctionType):
        for step, part in named_parts(value):
            yield ast.literal_eval(step[1:-1]) if step.startswith("[") else step[1:], part


def _may_hold(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return is_users(attributes_of(value).get("__file__"))
    return not isinstance(value, type) or value.__module__ == "__main__"


@dataclass
class _Use:
    """Looks for code that reads one changed part of a variable, also in the functions and methods that it calls."""

    way: _Way
    globals: dict[str, Any]
    seen: set[types.CodeType]

    def is_in(self, instructions: Instructions) -> bool:
        for position, one in enumerate(instructions):
            if _stores(one, self.way.name):
                return False
            if _loads(one, self.way.name) and self._reads_the_part(instructions[position + 1 :]):
                return True
            if self.way.is_global and any(self.is_in(_instructions(code)) for code in self._code_behind(one)):
                return True
        return False

    def _code_behind(self, instruction: dis.Instruction) -> list[types.CodeType]:
        found = instruction.argval
        if instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
            found = self.globals.get(found)
        members = vars(found).values() if isinstance(found, type) and _may_hold(found) else [found]
        codes = [code for code in map(_users_code, members) if code and code not in self.seen]
        self.seen.update(codes)
        return codes

    def _reads_the_part(self, following: Instructions) -> bool:
        steps = steps_from(following)
        if following and following[0].opname == "STORE_ATTR":
            return False
        if self.way.key is None or not steps:
            return True
        is_item, key = steps[0]
        member = None if is_item else self._member(key)
        if key == self.way.key or member is None:
            return bool(key == self.way.key)
        return self._is_named_by_method(member)

    def _member(self, name: str) -> Any:
        """Returns the holder's method or property, or a module's function, which may read the part in turn."""
        holder = self.way.holder
        if isinstance(holder, types.ModuleType):
            return vars(holder).get(name) if _users_code(vars(holder).get(name)) else None
        member = inspect.getattr_static(holder if isinstance(holder, type) else type(holder), name, None)
        return member.__func__ if isinstance(member, (staticmethod, classmethod)) else member

    def _is_named_by_method(self, member: Any) -> bool:
        """A library's method may read any part."""
        code = _users_code(member.fget if isinstance(member, property) else member)
        if code is None:
            return callable(member) or inspect.isdatadescriptor(member)
        if code in self.seen:
            return False
        self.seen.add(code)
        words = {word for inner in nested_code(code) for word in words_in(inner)}
        others = (self._member(word) for word in words)
        return self.way.key in words or any(self._is_named_by_method(other) for other in others if _users_code(other))


def _users_code(value: Any) -> types.CodeType | None:
    value = attributes_of(value).get("_plain_function", value)
    code = value.__code__ if isinstance(value, types.FunctionType) else value
    return code if isinstance(code, types.CodeType) and is_users(code.co_filename) else None


def _accesses(change: Change, code: types.CodeType) -> list[bool]:
    """Says, for each use of the changed variable, attribute or item in turn, whether it is an assignment."""
    kinds = ("_GLOBAL", "_DEREF") if change.key is None else ("_ATTR", "_CONST")
    word = change.place.name if change.key is None else change.key
    return [
        one.opname.startswith("STORE_") or (one.opname == "LOAD_CONST" and following.opname == "STORE_SUBSCR")
        for one, following in itertools.pairwise(_instructions(code))
        if one.opname.startswith(("LOAD_", "STORE_")) and one.opname.endswith(kinds) and one.argval == word
    ]


def builds_on_the_old_value(change: Change, own: Iterable[types.CodeType]) -> bool:
    """Tells whether another call would have started from a change, as with weights, a counter or the best score."""
    if change.is_new or change.is_in_an_array:
        return not change.is_new
    return any(any(accesses) and not accesses[0] for accesses in (_accesses(change, code) for code in own))


def _is_a_setting(change: Change, own: Iterable[types.CodeType]) -> bool:
    """Tells whether the call assigns the value and then reads it, as in `args.lr = lr`."""
    all_accesses = (_accesses(change, code) for code in own)
    return not change.is_in_an_array and any(one and one[0] and not all(one) for one in all_accesses)


def _is_a_cache(change: Change, own: Iterable[types.CodeType]) -> bool:
    """Tells whether the call fills a gap after it has looked whether the value is there."""
    for code in own if change.is_new else ():
        for one, following in itertools.pairwise(_instructions(code)):
            is_a_test = following.opname == "CONTAINS_OP" or following.opname.endswith("_NONE")
            is_a_test |= following.opname == "LOAD_CONST" and following.argval is None  # `is None` in Python 3.10
            if _loads(one, change.place.name) and (is_a_test or following.argval in ("get", "setdefault")):
                return True
    return False
