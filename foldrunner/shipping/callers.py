"""Reads the code around a call: which names its loop changes, and whether it goes on to use what the call changed.

It reads the bytecode of the user's frames, which a notebook and `python -c` have too.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import sys
import threading
import types
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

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
_MOST_STEPS = 2  # from a variable to the value that the call was given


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
        return [name for frame in self._frames for name, _, _ in _variables_leading_to(value, frame.frame)]

    def later_use(self, change: Change, value: Any, called: Any, own: Sequence[types.CodeType]) -> str | None:
        """Returns the variable by which the callers go on to use a value that the call has changed.

        Args:
            called: The function that has made the change.
            own: All code that the function may run.
        """
        is_by_name = change.key is None and type(value) in (int, float, str, bool, tuple, type(None))
        is_a_cache = _is_a_cache(change, own)
        passed_over = set(own) if is_a_cache else set(filter(None, [_users_code(called)]))
        for frame in reversed(self._frames):
            found = [(change.place.name, 0, True)] if is_by_name else _variables_leading_to(value, frame.frame)
            for name, depth, is_global in found:
                key = None if depth else change.key
                use = _Use(name, value, key, is_global, frame.frame.f_globals, set(passed_over))
                if use.is_in(frame.next_round) or use.is_in(frame.onwards):
                    return name
                is_kept = not any(_stores(one, name) for one in (*frame.loop, *frame.onwards))
                if is_kept and _is_a_cell(frame.frame) and not (is_a_cache or _is_a_setting(change, own)):
                    return name  # any later cell may use it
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


def _variables_leading_to(value: Any, frame: types.FrameType) -> Iterator[tuple[str, int, bool]]:
    """Yields each variable that is the value or holds it, with the steps to it, and whether it is a global."""
    wanted = {id(value)}
    for link in ("base", "_base"):  # of a view of an array or a tensor
        if hasattr(type(value), "shape") and getattr(value, link, None) is not None:
            wanted.add(id(getattr(value, link)))
    is_top_level = not frame.f_code.co_flags & inspect.CO_OPTIMIZED
    local = {} if is_top_level else dict(frame.f_locals)
    for name, variable in [*local.items(), *frame.f_globals.copy().items()]:
        level = [variable] if name.isidentifier() and not name.startswith("_") and name not in ("In", "Out") else []
        for depth in range(_MOST_STEPS + 1):
            if any(id(one) in wanted for one in level):
                yield name, depth, name not in local
                break
            holders = [one for one in level if not callable(one) or isinstance(one, type)]
            level = [part for one in holders if _may_hold(one) for _, part in named_parts(one)]


def _may_hold(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        return is_users(attributes_of(value).get("__file__"))
    return not isinstance(value, type) or value.__module__ == "__main__"


@dataclass
class _Use:
    """Looks for code that reads one changed part of a variable, also in the functions and methods that it calls."""

    name: str
    value: Any
    key: str | int | None
    is_global: bool
    globals: dict[str, Any]
    seen: set[types.CodeType]

    def is_in(self, instructions: Instructions) -> bool:
        for position, one in enumerate(instructions):
            if _stores(one, self.name):
                return False
            if _loads(one, self.name) and self._reads_the_part(instructions[position + 1 :]):
                return True
            if self.is_global and any(self.is_in(_instructions(code)) for code in self._code_behind(one)):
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
        if self.key is None or not steps:
            return True
        is_item, key = steps[0]
        member = None if is_item else inspect.getattr_static(type(self.value), key, None)
        if key == self.key or member is None:
            return bool(key == self.key)
        return self._is_named_by_method(member)

    def _is_named_by_method(self, member: Any) -> bool:
        """A library's method may read any part."""
        code = _users_code(member.fget if isinstance(member, property) else member)
        if code is None:
            return callable(member) or inspect.isdatadescriptor(member)
        if code in self.seen:
            return False
        self.seen.add(code)
        words = {word for inner in nested_code(code) for word in words_in(inner)}
        others = (inspect.getattr_static(type(self.value), word, None) for word in words)
        return self.key in words or any(self._is_named_by_method(other) for other in others if _users_code(other))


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
            if _loads(one, change.place.name) and (is_a_test or following.argval in ("get", "setdefault")):
                return True
    return False
