"""Finds results that a task writes into the caller's variables, as in `oof[rows] = ...`. They end with its process.

The caller lists what its code goes on to use after the call. A trial digests those values before and after its task.
"""

from __future__ import annotations

import dis
import itertools
import math
import sys
import traceback
import types
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from foldrunner.core.options.checks import is_instance
from foldrunner.core.system.project import is_project_file
from foldrunner.core.trial.variables import instructions_of, steps_from
from foldrunner.shipping.digest import Digester
from foldrunner.shipping.load import captured_by

_MOST_ITEMS = 2_000  # of a longer list, every so-manieth is digested
_MOST_NUMBERS = 2**20
_CAPTURED = ""  # in the place of a module's name
_ABSENT = object()


class Use(NamedTuple):
    """A value that the caller's code goes on to use, and the way to it in a trial."""

    label: str
    module: str
    name: str
    steps: tuple[tuple[bool, Any], ...]


def uses_after_the_call(task: Any, named: Collection[str], task_words: Collection[str]) -> list[Use]:
    """Lists the values that both the task can reach and the rest of the calling code uses.

    Args:
        named: The script's globals that the task leads to.
        task_words: The names in its code. A function among them keeps its own state, such as a cache.
    """
    finder = _UseFinder(task, named, task_words)
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if _is_users(frame.f_globals) and frame.f_code.co_filename != "<frozen runpy>":
            later = [one for one in instructions_of(frame.f_code) if one.offset > frame.f_lasti]
            finder.read(
                frame.f_code, later, frame.f_globals, {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)
            )
    main = vars(sys.modules["__main__"])
    if "__file__" not in main and "get_ipython" in main:  # the cells that will use them are not written yet
        for name in named:
            if isinstance(main.get(name), list) or hasattr(type(main.get(name)), "shape"):
                finder.uses.add(Use(name, "__main__", name, ()))
    return sorted(finder.uses, key=repr)


def _is_users(names: Mapping[str, Any]) -> bool:
    return is_project_file(names["__file__"]) if names.get("__file__") else names.get("__name__") == "__main__"


def _carried_by(task: Any) -> dict[str, Any]:
    return captured_by(task) | {"the task": getattr(task, "__self__", task)}


class _UseFinder:
    def __init__(self, task: Any, named: Collection[str], task_words: Collection[str]) -> None:
        self.uses: set[Use] = set()
        self._task, self._named, self._task_words = task, named, task_words
        self._carried = _carried_by(task)
        self._seen: set[types.CodeType] = set()

    def read(
        self, code: types.CodeType, later: Sequence[dis.Instruction], names: dict[str, Any], local: Mapping[str, Any]
    ) -> None:
        bound_anew: set[str] = set()
        for position, one in enumerate(later):
            # From Python 3.13, one instruction may name two variables.
            first, last = (one.argval[0], one.argval[-1]) if "FAST_LOAD" in one.opname else (one.argval, one.argval)
            if one.opname.startswith(("STORE_NAME", "STORE_GLOBAL", "STORE_FAST", "STORE_DEREF")):
                bound_anew.add(first)
            if isinstance(one.argval, types.CodeType):  # of a comprehension, for one
                outer = {name: local[name] for name in one.argval.co_freevars if name in local.keys() - bound_anew}
                unchanged = {name: value for name, value in names.items() if name not in bound_anew}
                self.read(one.argval, instructions_of(one.argval), unchanged, outer)
            elif one.opname in ("LOAD_NAME", "LOAD_GLOBAL") and last in names and last not in bound_anew:
                self._use(last, names[last], names["__name__"], steps_from(later[position + 1 : position + 99]))
            elif ("LOAD_FAST" in one.opname or one.opname == "LOAD_DEREF") and last in local.keys() - bound_anew:
                self._use(last, local[last], None, steps_from(later[position + 1 : position + 99]))

    def _use(self, name: str, value: Any, module: str | None, steps: list[tuple[bool, Any]]) -> None:
        if isinstance(value, types.ModuleType) and not _is_users(vars(value)):
            return
        found, taken = _follow(value, steps)
        label = name + "".join(f"[{key!r}]" if is_item else f".{key}" for is_item, key in steps[:taken])
        if isinstance(found, types.FunctionType):
            is_callers = found is not self._task and found.__name__ not in self._task_words
            if is_callers and _is_users(found.__globals__) and found.__code__ not in self._seen:
                self._seen.add(found.__code__)
                self.read(found.__code__, instructions_of(found.__code__), found.__globals__, {})
        elif isinstance(value, types.ModuleType):
            if steps:
                self.uses.add(Use(label, value.__name__, steps[0][1], tuple(steps[1:])))
        elif module and (module != "__main__" or name in self._named):
            self.uses.add(Use(label, module, name, tuple(steps)))
        else:
            for key, carried in self._carried.items():
                if carried is value and (key == name or not isinstance(value, (int, float, str, type(None)))):
                    self.uses.add(Use(label, _CAPTURED, key, tuple(steps)))


def _follow(value: Any, steps: Sequence[tuple[bool, Any]]) -> tuple[Any, int]:
    """Goes as far as the steps name parts and not methods, without running the user's code. Counts those taken."""
    for taken, (is_item, key) in enumerate(steps):
        is_frame = is_instance(value, "pandas", "DataFrame")
        if isinstance(value, dict) and is_item:
            value = dict.get(value, key, _ABSENT)
        elif is_frame and isinstance(key, str) and (is_item or key in value.columns):
            value = value.get(key, _ABSENT)
        elif not is_item and key in ("shape", "dtype"):
            return _ABSENT, taken
        elif not is_item and not is_frame and key in getattr(value, "__dict__", ()):
            value = vars(value)[key]
        else:
            return value, taken
    return value, len(steps)


class _ResultDigester(Digester):
    """Digests what can hold a result: numbers, containers, arrays, and a model's weights. It samples large ones."""

    def _pieces(self, value: Any) -> list[str]:
        if isinstance(value, (dict, list, tuple, deque)):
            items = value.items() if isinstance(value, dict) else value
            sample = itertools.islice(items, 0, None, len(value) // _MOST_ITEMS + 1)
            return [str(len(value)), *self._each(sample)]
        if is_instance(value, "numpy", "ndarray") and value.size > _MOST_NUMBERS:
            value = value.flat[:: value.size // _MOST_ITEMS + 1]
        elif is_instance(value, "torch", "Tensor") and math.prod(value.shape) > _MOST_NUMBERS:
            value = value.detach().reshape(-1)[:: value.numel() // _MOST_ITEMS + 1]
        return super()._pieces(value)

    def _definition(self, value: Any) -> list[str]:
        return []

    def _object(self, value: Any) -> list[str]:
        if is_instance(value, "torch.nn", "Module"):
            return self._each(value.parameters())
        if is_instance(value, "numpy", "generic"):
            return [repr(value)]
        if is_instance(value, "sklearn.base", "BaseEstimator"):
            parts = [step for _, step in vars(value).get("steps", ())]
            return [*sorted(name for name in vars(value) if name.endswith("_")), *self._each(parts)]
        return []  # others change as they are used: generators, caches, transforms


def watch(uses: Sequence[Use], task: Any) -> Callable[[], list[str]]:
    """Returns a function that gives the labels of the values that have changed since."""
    uses = [use for use in uses if use.module == _CAPTURED or use.module in sys.modules]

    def digest(use: Use) -> str:
        names = _carried_by(task) if use.module == _CAPTURED else vars(sys.modules[use.module])
        return _ResultDigester().digest(_follow(names.get(use.name, _ABSENT), use.steps)[0])

    before = {use: digest(use) for use in uses}
    return lambda: sorted({use.label for use in uses if digest(use) != before[use]})


def describe_lost(labels: str) -> str:
    return (
        f"The task changes {labels}, which your code uses after the call. Each trial has a copy of its own, so the "
        "change never arrives. Return the value from the task, and read it with run.returned(), or save predictions "
        "with trial.save_predictions(). If that is meant, change a copy."
    )
