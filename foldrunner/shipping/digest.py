"""Digests of Python values that are equal for equal values, in any process.

Pickles will not do for that: they differ with set order, object identity, line numbers and memory layout.
"""

from __future__ import annotations

import argparse
import dis
import functools
import hashlib
import inspect
import logging
import os
import re
import sys
import types
from collections.abc import Callable, Collection, Iterable
from pathlib import PurePath
from typing import Any

import cloudpickle

from foldrunner.core.options.checks import is_instance
from foldrunner.shipping import served, syntax
from foldrunner.shipping.functions import words_in
from foldrunner.shipping.load import captured_by

SHORTEST_SECRET = 8  # a shorter text turns up by chance
_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, type(Ellipsis))
_SECRET_NAME = re.compile(r"(?:(?<!LABEL_)(?<!IMAGE_)KEY|TOKEN|AUTH)(?![A-Z])|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
# A new one of these changes no number. A name such as MODEL_KEY or MASK_TOKEN may well be a setting.
_CREDENTIAL = re.compile(
    r"SECRET|PASSW|CREDENTIAL|(API|ACCESS|PRIVATE)_?KEY|(API|ACCESS|AUTH|HF|HUB)_?TOKEN", re.IGNORECASE
)
_VARIABLE_DIGEST_LENGTH = 6  # enough to notice another value, and too short to find a secret by
# What Python itself adds to a class, and what does not bear on its behaviour.
_IGNORED_CLASS_MEMBERS = {
    *("__dict__", "__weakref__", "__doc__", "__firstlineno__", "__slotnames__", "__static_attributes__"),
    *("__annotations__", "__dataclass_fields__", "__dataclass_params__", "_abc_impl"),
}


def secrets_in_environment() -> dict[str, str]:
    """Returns the names of the variables whose values are never stored, by value."""
    return {value: name for name, value in os.environ.items() if len(value) >= SHORTEST_SECRET and is_secret_name(name)}


def is_secret_name(variable: str) -> bool:
    return bool(_SECRET_NAME.search(variable))


def is_credential(variable: str) -> bool:
    return bool(_CREDENTIAL.search(variable))


def variable_digest(name: str, value: str) -> str:
    return syntax.short_hash(name, value)[:_VARIABLE_DIGEST_LENGTH]


def beside_the_values(array: Any) -> list[Any]:
    """Returns what a plain NumPy array of the values lacks: a mask, or the categories with their order."""
    if is_instance(array, "numpy.ma", "MaskedArray"):
        return [sys.modules["numpy.ma"].getmaskarray(array)]
    if is_instance(array, "pandas", "DataFrame"):
        return [part for _, column in array.items() for part in beside_the_values(column)]
    if is_instance(array, "pandas", "Series") and array.dtype == "category":
        return [array.cat.categories.to_numpy()]
    return []


def is_in_main(function: types.FunctionType) -> bool:
    return function.__globals__ is vars(sys.modules["__main__"])


def is_found_by_name(value: Any) -> bool:
    """Whether its module and qualified name lead back to it, so that a pickle can refer to it by those."""
    found: Any = sys.modules.get(getattr(value, "__module__", None) or "")
    for name in getattr(value, "__qualname__", "<unnamed>").split("."):
        found = None if found is None else getattr(found, name, None)  # None has attributes too, such as __new__
    return found is value


class Digester:
    """Digests values, and notes the modules and the script's names that they use, which a trial will need too."""

    def __init__(
        self,
        is_replayed: Callable[[Any], bool] = lambda value: False,
        root: str | None = None,
        unread: Collection[str] = (),
    ) -> None:
        """
        Args:
            root: The project's folder. With it, digests of paths survive a move of the project.
            unread: The attributes of parsed arguments to leave out, given a `root`.
        """
        self.words: set[str] = set()  # of the code that was digested
        self._root, self.unread = root, unread
        self.has_met_paths = False  # of the project's files
        self.modules: set[str] = set()
        self.main_names: set[str] = set()
        self.main_code: list[types.CodeType] = []
        self.named_values: list[tuple[str, Any]] = []
        self._is_replayed = is_replayed
        self._secrets = secrets_in_environment()
        self._seen: dict[int, tuple[str, Any]] = {}  # holds each value, so that its id is not reused
        self._states: dict[int, Any] = {}  # what a pickle would hold of each object, by its id

    def digest(self, value: Any) -> str:
        if type(value) in _SCALARS:
            if type(value) is str:
                value = self._without_secret(value)
                if self._root:
                    value = self._moved(value)
            # Python refuses to write a very long integer in decimal.
            return syntax.short_hash(hex(value) if type(value) is int else ascii(value))
        if id(value) not in self._seen:
            self._seen[id(value)] = ("cycle", value)
            try:
                pieces = self._pieces(value)
            except Exception:  # no pickle can hold it either, and pickling reports that
                pieces = []
            self._seen[id(value)] = (syntax.short_hash(type(value).__name__, *pieces), value)
        return self._seen[id(value)][0]

    def forget(self) -> list[Any]:
        """Returns the objects that were digested since the last call, and drops their digests."""
        seen, self._seen, self._states = self._seen, {}, {}
        return [value for _, value in seen.values()]

    def values_in(self, task: Any) -> dict[str, Any]:
        """The named values that went into a callable's digest, which has been taken. Not those that a pickle omits."""
        if isinstance(task, functools.partial):
            return self.values_in(task.func) | captured_by(task)
        if isinstance(task, types.FunctionType):
            return captured_by(task)
        state = self._states.get(id(task.__self__ if isinstance(task, types.MethodType) else task))
        if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):  # of a class with slots
            state = state[1]
        return state if isinstance(state, dict) else {}

    def _without_secret(self, text: str) -> str:
        name = self._secrets.get(text)
        if name is None:
            return text
        return name + variable_digest(name, text) if self._root and not is_credential(name) else name

    def _moved(self, text: str) -> str:
        if str(self._root) not in text:
            return text
        self.has_met_paths = True
        return f"{text}{os.sep}".replace(f"{self._root}{os.sep}", "{project}")

    def _each(self, values: Iterable[Any]) -> list[str]:
        return [self.digest(value) for value in values]

    def _pieces(self, value: Any) -> list[str]:
        if type(value) in (list, tuple):
            return self._each(value)
        if type(value) in (set, frozenset):
            return sorted(self._each(value))
        if type(value) is dict:
            return sorted(self.digest(key) + self.digest(item) for key, item in value.items())
        if self._root and isinstance(value, PurePath):
            return [self.digest(str(value))]
        if self._root and isinstance(value, (argparse.Namespace, types.SimpleNamespace)):
            return [self.digest({key: item for key, item in vars(value).items() if key not in self.unread})]
        if isinstance(value, types.ModuleType):
            self.modules.add(value.__name__)
            return [value.__name__]
        if isinstance(value, types.CodeType):
            return self._code(value)
        if isinstance(value, (type, types.FunctionType)) or (callable(value) and is_found_by_name(value)):
            return self._definition(value)
        if value is os.environ or isinstance(value, logging.Logger) or served.must_stay(value):
            return []
        if isinstance(value, (set, frozenset)):
            return [self.digest(type(value)), *sorted(self._each(value))]
        if pieces := self._array(value):
            # The identity of a run's data, which has no root, stays as earlier releases made it.
            return pieces + self._each(beside_the_values(value) if self._root else ())
        return self._object(value)

    def _definition(self, value: Any) -> list[str]:
        module, name = value.__module__, value.__qualname__
        # Behind a decorator such as hydra.main too, the script's source speaks for it: bytecode varies with Python.
        decorated: Any = vars(sys.modules["__main__"]).get(name)
        if self._is_replayed(decorated) and inspect.unwrap(decorated) is value:
            value = decorated
        if module == "__main__" and is_found_by_name(value):
            self.main_names.add(name.partition(".")[0])
        # The script's wrapper of a module's function may have taken over that function's name and place.
        is_of_the_script = module == "__main__" or (
            self._root and type(value) is types.FunctionType and is_in_main(value)
        )
        if self._is_replayed(value) or (not is_of_the_script and is_found_by_name(value)):
            self.modules.add(module)
            return [module, name]
        if isinstance(value, type):
            members = {key: item for key, item in vars(value).items() if key not in _IGNORED_CLASS_MEMBERS}
            return [value.__name__, *self._each([value.__bases__, members])]
        return self._function(value) if isinstance(value, types.FunctionType) else self._object(value)

    def _function(self, function: types.FunctionType) -> list[str]:
        code = function.__code__
        self.modules |= syntax.modules_imported_by_code(code)
        captured = captured_by(function)
        if is_in_main(function):
            self.main_names |= syntax.globals_read(code)
            self.main_code.append(code)
        else:
            known = function.__globals__
            captured |= {name: known[name] for name in sorted(syntax.globals_read(code)) if name in known}
        self.named_values += captured.items()
        return self._each([code, captured, function.__defaults__, function.__kwdefaults__])

    def _code(self, code: types.CodeType) -> list[str]:
        self.words.update(words_in(code))
        pieces = [ascii((code.co_argcount, code.co_kwonlyargcount, code.co_varnames))]
        for instruction in dis.get_instructions(code):
            if instruction.opname not in ("NOP", "EXTENDED_ARG"):
                is_constant = instruction.opcode in dis.hasconst
                argument = code.co_consts[instruction.arg or 0] if is_constant else instruction.argval
                pieces += [instruction.opname, self.digest(argument)]
        return pieces

    def _array(self, value: Any) -> list[str]:
        if is_instance(value, "torch", "Tensor"):
            torch = sys.modules["torch"]
            pieces = [str(value.dtype), str(tuple(value.shape))]
            plain = value.detach().as_subclass(torch.Tensor).cpu().to_dense().contiguous()
            return [*pieces, self.digest(plain.reshape(-1).view(torch.uint8).numpy())]
        if is_instance(value, "pandas", "DataFrame"):
            columns = [list(value.columns), *(column.to_numpy() for _, column in value.items())]
            is_numbered = value.index.equals(sys.modules["pandas"].RangeIndex(len(value)))
            return self._each(columns if is_numbered or not self._root else [*columns, value.index.to_numpy()])
        if is_instance(value, "pandas", "Series"):
            return self._each([value.to_numpy(), value.index.to_numpy()])
        if is_instance(value, "numpy", "ndarray"):
            np = sys.modules["numpy"]
            if value.dtype.hasobject:
                return [self.digest(value.tolist())]
            content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return [str(value.dtype), str(value.shape), hashlib.sha256(content.data).hexdigest()]
        return []

    def _object(self, value: Any) -> list[str]:
        if is_instance(value, "monai.data", "Dataset") and hasattr(value, "data"):
            # Caches hold object ids and the order in which threads filled them.
            return self._each([type(value), value.data, getattr(value, "transform", None)])
        if is_instance(value, "monai.transforms", "Randomizable"):
            # Compose seeds its transforms from the clock unless told otherwise.
            return self._each([type(value), {key: item for key, item in vars(value).items() if key != "R"}])
        reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [reduced]
        maker, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if not isinstance(value, (argparse.Namespace, types.SimpleNamespace)):  # of those, some attributes may change
            self._states[id(value)] = state
        return self._each([maker, arguments, state, list(items or ()), dict(pairs or ())])
