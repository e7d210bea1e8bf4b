"""Reads the settings that the project's modules, classes and config objects hold at the call, to send them by value.

Models, datasets, locks and the like are no settings. A trial makes its own, unless the program has put one there.
"""

from __future__ import annotations

import argparse
import copy
import enum
import os
import pickle
import re
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from foldrunner.core.system.project import is_project_file
from foldrunner.errors import warn
from foldrunner.shipping import sources
from foldrunner.shipping.bindings import Bindings, bindings_of
from foldrunner.shipping.digest import Digester, is_found_by_name
from foldrunner.shipping.load import Branch, Settings, is_only_its_attributes
from foldrunner.shipping.snapshot_file import Call
from foldrunner.shipping.switches import SWITCHES, read_switches
from foldrunner.shipping.usage_files import Inputs
from foldrunner.shipping.variables import RUN_OPTIONS

SETTING = "setting "
_EVIDENT = "!"  # before the digest of a value that the program is known to have set
_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, slice, PurePath, enum.Enum)
_SMALL_VALUES = {"dtype", "device", "Size", "Pattern", "Decimal", "Fraction", "timedelta", "float32", "int64"}
_CONFIG_LIBRARIES = {
    *("omegaconf", "yacs", "easydict", "ml_collections", "addict", "munch", "box", "mmengine", "configparser"),
    *("pydantic", "pydantic_settings"),
}
_PLAIN_BASES = {"builtins", "abc", "typing", "argparse", "types"}
_MOST_ITEMS = 100_000  # a larger container is data
_MOST_PARTS = 500  # a larger dict is sent and compared as one value
_DEEPEST = 8


@dataclass(frozen=True)
class PackedSettings:
    content: bytes
    digests: dict[str, str]  # by label
    words: set[str]  # of the code that is sent by value, and so is in no file that a trial runs


@dataclass(frozen=True)
class _Place:
    """Where a value was found."""

    module: str
    bindings: Bindings
    trail: tuple[Any, ...] = ()
    is_of_the_process: bool = False  # as its holder was made

    @property
    def label(self) -> str:
        return f"{SETTING}{self.module}:{'.'.join(map(str, self.trail))}"


class SettingsReader:
    """
    Args:
        pickled: Gives a value's pickle, or raises.
        script: What the caller's script binds, if there is one.
        touched: The words in the part of the script that only the caller runs.
    """

    def __init__(
        self, pickled: Callable[[Any], bytes], digester: Digester, script: Bindings | None, touched: Collection[str]
    ) -> None:
        self.evident_values: list[Any] = []
        self._pickled, self._digester, self._touched = pickled, digester, touched
        self._stored_by_script = dict(script.stored) if script else {}
        self._stored = defaultdict(set, copy.deepcopy(self._stored_by_script))
        self._may_set_anything = script is None or "setattr" in script.words  # a notebook's cells are not read
        self._modules: dict[str, Branch] = {}
        self._files: dict[str, str] = {}
        self._digests: dict[str, str] = {}
        self._branches: dict[int, tuple[Branch, Any]] = {}  # holds each value, so that its id is not reused
        self._of_the_process: set[str] = set()
        self._found: dict[str, tuple[types.ModuleType, Bindings]] = {}
        self._packages = {""}  # the project's
        self._own_names: set[str] = set()  # these two are of the module that is being read
        self._derived_names: set[str] = set()

    def read_modules(self, reached: Collection[str]) -> None:
        """`reached`: those that the task is known to need, of which alone anything is said."""
        found = self._found
        for name, module in sorted(sys.modules.copy().items()):
            file = vars(module).get("__file__") if type(module) is types.ModuleType else None
            if module is sys.modules["__main__"] or not (file and file.endswith(".py") and is_project_file(file)):
                continue
            if not sources.is_edited_since_import(name, module):
                found[name] = (module, bindings_of(Path(file).read_bytes()))
                self._files[name] = os.path.abspath(file)
            elif name in reached:
                warn(
                    f"{file} has been edited since this process imported it. Trials run it as it is now, without "
                    "what was set in it here. Reload it, or start the program again."
                )
        self._packages.update(name.partition(".")[0] for name in found)
        for _, bindings in found.values():
            for key, holders in bindings.stored.items():
                self._stored[key] |= holders - {""}
            self._of_the_process |= bindings.of_the_process
            self._may_set_anything |= "setattr" in bindings.words
        for name, (module, bindings) in found.items():
            self._read_module(name, vars(module), bindings)

    def read_script(self, values: dict[str, Any], bindings: Bindings) -> None:
        self._of_the_process |= bindings.of_the_process
        self._read_module("__main__", values, bindings)

    def packed(self, words: set[str]) -> PackedSettings:
        switches = read_switches()
        digests = {
            f"the switch {name}": self._digester.digest(switches.get(name, switch.default))
            for name, switch in SWITCHES.items()
            if not name.endswith(("set_start_method", "set_sharing_strategy"))  # these change no number
        }
        return PackedSettings(
            pickle.dumps(Settings(self._modules, self._files, switches)), digests | self._digests, words
        )

    def _read_module(self, name: str, values: dict[str, Any], bindings: Bindings) -> None:
        self._own_names = bindings.of_the_process | bindings.depending_on(self._of_the_process & values.keys())
        self._derived_names = bindings.depending_on(
            [one for one, package in bindings.imported_from.items() if package in self._packages]
        )
        branch = self._fill(Branch(is_dict=False), sys.modules[name], values, _Place(name, bindings))
        if any(branch.parts.values()):
            self._modules[name] = branch

    def _fill(self, branch: Branch, holder: Any, values: Any, place: _Place) -> Branch:
        is_namespace = isinstance(holder, (type, types.ModuleType))
        for key, value in list(values.items()):
            if not branch.is_dict and (key.startswith(("__", "_abc_")) or isinstance(value, types.ModuleType)):
                continue
            is_evident = key in self._touched and _names(self._stored_by_script.get(key, ()), holder, place)
            if not (place.trail or is_evident) and self._is_of_another_module(key, place):
                continue  # it is read there, beside the source that made it
            is_own = self._is_own(key, holder, place)
            inner = _Place(place.module, place.bindings, (*place.trail, key), is_own and key not in self._touched)
            part: Branch | bytes | None = self._branch(value, inner)
            if part is None:
                is_evident = is_evident or (is_namespace and not is_own and self._is_not_as_written(key, value, place))
                if is_own:  # a store of that name on some other object must not give a trial the caller's device
                    is_global = is_namespace and "" in place.bindings.stored.get(key, ())
                    may_be_set = is_global or _names(self._stored.get(key, ()), holder, place)
                else:
                    may_be_set = not is_namespace or self._may_have_been_set(key, value, place)
                if is_evident or (may_be_set and _is_setting(value)):
                    part = self._leaf(value, inner, is_evident)
            if is_evident:
                branch.evident.add(key)
            elif key in self._derived_names and key not in self._stored and isinstance(part, bytes):
                branch.derived.add(key)
            branch.parts[key] = part
        branch.has_all_keys = branch.is_dict and place.trail[0] in self._touched
        return branch

    def _is_of_another_module(self, key: str, place: _Place) -> bool:
        bindings = place.bindings
        if "" in bindings.stored.get(key, ()) or _names(self._stored.get(key, ()), sys.modules[place.module], place):
            return False
        if bindings.binds(key):
            return bindings.imported_from.get(key) in self._packages and bindings.is_only_imported(key)
        if "*" not in bindings.imported_from:
            return False
        value = vars(sys.modules[place.module])[key]
        return any(
            theirs.binds(key) and vars(module).get(key, theirs) is value for module, theirs in self._found.values()
        )

    def _is_own(self, key: Any, holder: Any, place: _Place) -> bool:
        """Whether each process has to make this value for itself."""
        makers = {base.__module__ for base in type(holder).__mro__} & self._found.keys()
        if any(key in self._found[module][1].of_the_process for module in makers):
            return True
        if place.bindings.binds(key):
            return key in self._own_names
        return place.is_of_the_process or key in self._of_the_process

    def _is_not_as_written(self, key: str, value: Any, place: _Place) -> bool:
        """Whether the source gives it another plain value."""
        literals = place.bindings.literals(key)
        if not literals:
            return False
        if _is_setting(value):
            return all(repr(value) != repr(literal) for literal in literals)
        # An object that the module has put there itself is a cache, which a trial fills for itself.
        return not key.startswith("_") and key not in place.bindings.stored and key in self._touched

    def _may_have_been_set(self, key: str, value: Any, place: _Place) -> bool:
        if self._stored.get(key) or key in place.bindings.stored:
            return True
        if callable(value):
            return self._may_set_anything and key in self._touched and getattr(value, "__name__", key) != key
        is_new = not place.bindings.binds(key)
        return is_new or self._may_set_anything or not isinstance(value, (*_SCALARS, tuple))

    def _branch(self, value: Any, place: _Place) -> Branch | None:
        if id(value) in self._branches:
            return self._branches[id(value)][0] if not isinstance(value, type) else None
        kind = type(value)
        if len(place.trail) > _DEEPEST:
            return None
        if isinstance(value, type):
            is_defined_here = value.__module__ == place.module and value.__qualname__ == ".".join(map(str, place.trail))
            if not is_defined_here or issubclass(value, enum.Enum):
                return None
            branch = Branch(is_dict=False)
        elif kind is dict and len(value) <= _MOST_PARTS and all(type(key) in (str, int) for key in value):
            branch = Branch(is_dict=True, kind=pickle.dumps(dict))
        elif kind in (argparse.Namespace, types.SimpleNamespace) or _is_of_a_plain_class(value):
            branch = Branch(is_dict=False, kind=self._pickled(kind))
        else:
            return None
        self._branches[id(value)] = (branch, value)
        return self._fill(branch, value, value if kind is dict else vars(value), place)

    def _leaf(self, value: Any, place: _Place, is_evident: bool) -> bytes | None:
        if isinstance(value, (property, staticmethod, classmethod)) and not is_evident:
            return None
        if getattr(value, "__name__", None) == place.trail[-1] and getattr(value, "__module__", "") == place.module:
            return None  # a definition that only shares its name with something that is stored
        try:
            content = self._pickled(value)
        except Exception as error:
            if is_evident:
                name = place.label.removeprefix(SETTING).removeprefix("__main__:").replace(":", ".")
                warn(
                    f"{name} is set in the parent only, as it cannot be pickled: {error}. "
                    "For trials to have it, set it at the script's top level or in the task."
                )
            return None
        if is_evident:
            self.evident_values.append(value)
        self._digests[place.label] = (_EVIDENT if is_evident else "") + self._digester.digest(value)
        return content


def _names(names: Collection[str], holder: Any, place: _Place) -> bool:
    """Whether one of them stands for this module, class, object or dict."""
    own_name = place.trail[-1] if place.trail else place.module.rpartition(".")[2]
    main = vars(sys.modules["__main__"])
    return own_name in names or any(main.get(name) is holder for name in names)


def _is_of_a_plain_class(value: Any) -> bool:
    """One of the project's that derives from no library's, as a model does."""
    kind = type(value)
    if not is_found_by_name(kind) or not is_only_its_attributes(value):
        return False
    return _is_the_projects(kind) and all(
        _is_the_projects(base) or base.__module__ in _PLAIN_BASES for base in kind.__mro__
    )


def _is_the_projects(kind: type) -> bool:
    return kind.__module__ == "__main__" or sources.is_project_module(kind.__module__)


def _is_setting(whole: Any) -> bool:
    """Whether it is made of plain values, config objects, and functions and classes that have a name."""
    queue = [whole]
    for value in queue:  # grows as it goes, so a cycle ends at the limit too
        kind = type(value)
        if issubclass(kind, _SCALARS) or kind.__name__ in _SMALL_VALUES:
            continue
        if issubclass(kind, dict):
            queue += [*dict.keys(value), *dict.values(value)]
        elif issubclass(kind, (list, tuple, set, frozenset)):
            queue += value
        elif issubclass(kind, (type, types.FunctionType, types.BuiltinFunctionType)):
            if not is_found_by_name(value):
                return False
        elif kind in (argparse.Namespace, types.SimpleNamespace) or _is_of_a_plain_class(value):
            queue += vars(value).values()
        elif hasattr(kind, "__dataclass_fields__") and not hasattr(value, "__dict__"):
            queue += [getattr(value, name, None) for name in kind.__dataclass_fields__]
        elif not any(base.__module__.partition(".")[0] in _CONFIG_LIBRARIES for base in kind.__mro__):
            return False
        if len(queue) > _MOST_ITEMS:
            return False
    return True


def changed_settings(record: Inputs, call: Call) -> list[str]:
    """Those that differ now, of the ones that the code which ran could have read."""
    changed = []
    words = None if record.words is None else set(record.words)
    for label in {*record.values, *call.values} if record.places else ():
        if not label.startswith(SETTING):
            continue
        then, now = record.values.get(label, []), call.values.get(label)
        if then and now:
            differs = {digest.lstrip(_EVIDENT) for digest in then} != {now.lstrip(_EVIDENT)}
        else:  # one caller had not imported the module, which is the same as having set nothing in it
            differs = any(digest.startswith(_EVIDENT) for digest in (*then, now or ""))
        module, _, path = label.removeprefix(SETTING).partition(":")
        trail = path.split(".")
        if not differs or (module != "__main__" and module not in record.modules):
            continue
        if trail[-1] in RUN_OPTIONS and (words is None or trail[-1] not in words):
            continue
        if words is None or trail[0] in words or (module != "__main__" and trail[-1] in words):
            changed.append(SETTING + (path if module == "__main__" else f"{module}.{path}"))
    return changed


def without_edited(
    content: bytes, source_then: Callable[[str], bytes | None], source_now: Callable[[str], bytes | None]
) -> tuple[bytes, set[str]]:
    """Stored settings, for a resume. Where a module's text now gives another value, the text wins. With those names."""
    settings: Settings = pickle.loads(content)  # it holds the project's values as bytes, so none of that is loaded
    edited: set[str] = set()
    texts = [(source_then(file), source_now(file)) for file in settings.files.values()]
    for then, now in texts:
        if then and now and then != now:
            edited |= bindings_of(then).edited_in(bindings_of(now))
    if not edited:
        return content, edited
    for _, now in texts:
        edited |= bindings_of(now or b"").depending_on(edited)
    queue = list(settings.modules.values())
    for branch in queue:  # grows as it goes
        for key, part in branch.parts.items():
            if isinstance(part, Branch) and part not in queue:
                queue.append(part)
            elif isinstance(part, bytes) and key in edited and key not in branch.evident:
                branch.parts[key] = None
        branch.has_all_keys = False  # or a key that the text has gained would be deleted
    return pickle.dumps(settings), edited


def is_superseded(label: str, digest: str, edited: set[str]) -> bool:
    """Whether `without_edited` has taken this setting out."""
    return label.startswith(SETTING) and not digest.startswith(_EVIDENT) and re.split("[:.]", label)[-1] in edited
