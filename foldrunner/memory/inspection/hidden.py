"""Finds containers that grow where no variable of the task leads: in a library's globals, or under construction.

There are too many to weigh them all. So one look notes their lengths, and the next weighs those that have grown.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

from foldrunner.core.trial import variables as names
from foldrunner.core.trial.variables import Place
from foldrunner.memory.inspection.strays import instances_of

_MOST_OBJECTS = 150_000
_MOST_DEPTH = 6
_FEWEST_ITEMS = 2
_CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, property, staticmethod, classmethod)
_DESCRIPTORS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType)
_HOLD_NOTHING = frozenset({type(None), bool, int, float, str, bytes, tuple, frozenset, *_CODE, *_DESCRIPTORS})


def all_lists() -> list[list[Any]]:
    """Also that of a comprehension which has not finished, and which no frame shows."""
    return [one for one in instances_of(list) if type(one) is list and len(one) >= _FEWEST_ITEMS]


def libraries_containers() -> Iterator[tuple[Place, Any]]:
    """Those within a few steps of a library's globals, each by its shortest name."""
    waiting, seen = deque(_libraries_globals()), {id(sys.modules)}
    while waiting and len(seen) < _MOST_OBJECTS:
        path, value = waiting.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        with contextlib.suppress(Exception):
            if names.length_of(value) >= _FEWEST_ITEMS:
                yield Place(None, "", ("".join(path),)), value  # it stands alone, as a variable does
            if len(path) < _MOST_DEPTH:
                for step, part in names.named_parts(value):
                    if type(part) not in _HOLD_NOTHING and not issubclass(type(part), type):
                        waiting.append(((*path, step), part))


def _libraries_globals() -> Iterator[tuple[tuple[str, ...], Any]]:
    for module_name, module in list(sys.modules.items()):
        namespace = names.attributes_of(module)
        if module_name.startswith("foldrunner") or names.is_users(namespace.get("__file__")):
            continue
        for name, value in list(namespace.items()):
            if type(value) in _HOLD_NOTHING or name.startswith("__"):
                continue
            if not issubclass(type(value), type) or vars(value).get("__module__") == module_name:
                yield (f"{module_name}.{name}",), value
