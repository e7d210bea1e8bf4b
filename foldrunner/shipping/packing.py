"""Packs a task and its data for another process, and says what their results depend on.

cloudpickle does the pickling. This adds what it lacks: the script's globals, file names for tracebacks, arrays that
trials can map instead of copy, and the environment's secrets kept out of the stored bytes.
"""

from __future__ import annotations

import contextlib
import functools
import io
import linecache
import os
import pickle
import sys
import types
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

import cloudpickle
import numpy as np

from foldrunner.core.store import mapped
from foldrunner.core.store.records import Code, CodePart
from foldrunner.core.system.project import is_project_file, project_root
from foldrunner.errors import TaskError
from foldrunner.shipping import syntax
from foldrunner.shipping.bindings import bindings_of
from foldrunner.shipping.digest import (
    Digester,
    captured_by,
    closure_of,
    is_found_by_name,
    is_in_main,
    secrets_in_environment,
)
from foldrunner.shipping.globals import Globals
from foldrunner.shipping.load import MainModule, Overlay, fill_main_function, new_main_function
from foldrunner.shipping.observing import nested_code, words_in
from foldrunner.shipping.script import Script, calling_functions, calling_line
from foldrunner.shipping.settings import PackedSettings, SettingsReader
from foldrunner.shipping.sources import ModuleFinder
from foldrunner.shipping.variables import RUN_OPTIONS

_FUNCTION_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__dict__",
)


@dataclass(frozen=True)
class Packed:
    task: bytes
    data: mapped.Chunks | None
    code: Code
    script: Script | None  # that trials replay
    settings: PackedSettings


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self, file: Any, packer: Packer, secrets: dict[str, str], buffers: mapped.Buffers | None = None
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers.take if buffers else None)
        self._maps = buffers is not None
        self._packer = packer
        self._secrets = secrets

    def persistent_id(self, value: Any) -> str | None:
        """A secret is stored as its variable's name, and `os.environ` as "". A trial looks them up in its own."""
        if type(value) is str:
            return self._secrets.get(value)
        return "" if value is os.environ else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (type, types.FunctionType)) and self._packer.is_replayed(value):
            return NotImplemented
        if isinstance(value, types.FunctionType) and self._packer.sends_main and is_in_main(value):
            state = ({name: getattr(value, name) for name in _FUNCTION_ATTRIBUTES}, closure_of(value))
            return new_main_function, (value.__code__,), state, None, None, fill_main_function
        if isinstance(value, types.CodeType):
            # cloudpickle replaces the file's name, without which a traceback shows neither file nor lines.
            maker, parts = cloudpickle.Pickler.dispatch_table[types.CodeType](value)
            return maker, tuple(value.co_filename if _is_nameless(part) else part for part in parts)
        reduced = mapped.reduce_for_mapping(value) if self._maps else NotImplemented
        return super().reducer_override(value) if reduced is NotImplemented else reduced


def _is_nameless(part: object) -> bool:
    return isinstance(part, str) and part == "<dynamic-code>"


class _Discard:
    def write(self, content: Any) -> None:
        pass


class Packer:
    """Packs one task.

    Args:
        sends_main: `False` where the receiver has a `__main__` of its own, as a command has.
        in_inputs: What will travel in the trials' inputs. A trial gets the globals that its classes and functions use.
    """

    def __init__(self, script: Script | None, *, sends_main: bool = True, in_inputs: Any = None) -> None:
        self.sends_main = sends_main
        self._in_inputs = in_inputs
        self._script = script
        self._main = vars(sys.modules["__main__"])
        self._digester = Digester(self.is_replayed)
        self._values: dict[str, Any] = {}  # of the globals that are sent

    def is_replayed(self, value: Any) -> bool:
        """Whether a trial has this function or class from its own replay of the script."""
        return (
            self._script is not None
            and getattr(value, "__module__", None) == "__main__"
            and is_found_by_name(value)
            and self._script.rebuilds(value.__qualname__.partition(".")[0])
        )

    def pack(self, task: Any, data: Any, finder: ModuleFinder, *, with_data: bool = True) -> Packed:
        """`task` may also be a `module:function` name. `with_data=False` sends only what the data's classes need."""
        code = _task_code(task, self._digester)
        task_names = set(self._digester.main_names)
        if not _is_plain(data):
            self._digester.digest(data)  # for the classes and functions in it
        self._digester.digest(self._in_inputs)
        self._require_guard()
        script, package = self._script, self._main.get("__package__")
        if script:
            self._digester.modules |= syntax.modules_imported(script.replayed, package)
        root = project_root(os.path.dirname(script.file) if script else os.getcwd())
        reader = self._read_modules(task, task_names, finder, root)
        reached = self._follow(self._digester, task_names)
        self._values = reached.rebound | reached.changed
        self._require_importable(finder)

        main = MainModule(
            script.source if script else None, self._file(), package, self._notebook_cells(), reached.pinned
        )
        overlay = Overlay(reached.rebound, reached.changed, {}, self._submodules())
        code |= reached.code
        modules = finder.project_code([*self._digester.modules, *overlay.submodules])
        if not self._digester.is_portable:
            portable = self._portable_code(task, task_names, modules, root)
            code = {label: replace(part, portable=portable.get(label, part).digest) for label, part in code.items()}
        if script:
            code |= script.parts_if_run()
            reader.read_script(self._left_to_settings(script, reached), bindings_of(script.source))
        return Packed(
            self._dump("The task", main, overlay, task),
            self.pack_data(data) if with_data else None,
            code | modules,
            script,
            reader.packed(self._digester.words),
        )

    def _follow(self, digester: Digester, task_names: set[str]) -> Globals:
        reached = Globals(self._script, digester, lambda value: self._why_unsendable(value) is None)
        reached.follow(task_names)
        return reached

    def _read_modules(self, task: Any, task_names: set[str], finder: ModuleFinder, root: str) -> SettingsReader:
        script, touched = self._script, set()
        if script:
            parent_only = script.parent_only(task_names, calling_functions())
            script.warn_of_lost_settings(parent_only, task_names)
            touched = script.words(parent_only)
        bindings = bindings_of(script.source) if script else None
        pickled = functools.partial(self._pickled, secrets=secrets_in_environment())
        reader = SettingsReader(pickled, Digester(self.is_replayed, root), bindings, touched)
        named = [task.partition(":")[0]] if isinstance(task, str) else []
        labels = finder.project_code([*self._digester.modules, *named])
        reader.read_modules([label.partition(" ")[2] for label in labels])
        for value in reader.evident_values:
            if callable(value):
                self._digester.digest(value)  # a function of the script needs its globals, as the task does
        return reader

    def _left_to_settings(self, script: Script, reached: Globals) -> dict[str, Any]:
        """The script's classes, and the globals that its definitions read but that are not sent whole."""
        sent = {*self._values, *(name for values in reached.pinned.values() for name in values)}
        names = (script.names_read(script.replayed) | script.definitions | reached.followed) - sent
        return {
            name: value
            for name, value in self._main.items()
            if name in names and not _is_plain_in(reached, name, value)
        }

    def _portable_code(self, task: Any, task_names: set[str], modules: Code, root: str) -> Code:
        """The same parts once more. The first digests stay as they are, since older run folders hold those."""
        unread = RUN_OPTIONS | (self._script.options_given() if self._script else set())
        unread -= self._digester.words
        for reached in self._digester.main_code:
            unread -= {name for inner in nested_code(reached) for name in words_in(inner)}
        for part in modules.values():
            with contextlib.suppress(OSError):
                unread -= bindings_of(Path(str(part.path)).read_bytes()).attributes
        digester = Digester(self.is_replayed, root, unread)
        code = _task_code(task, digester)
        digester.main_names |= self._digester.main_names
        return code | self._follow(digester, task_names).code

    def _pickled(self, value: Any, secrets: dict[str, str]) -> bytes:
        if type(value) in (type(None), bool, int, float):
            return pickle.dumps(value)
        buffer = io.BytesIO()
        _Pickler(buffer, self, secrets).dump(value)
        return buffer.getvalue()

    def pack_data(self, data: Any) -> mapped.Chunks | None:
        buffers = mapped.Buffers()
        return None if data is None else list(buffers.after(self._dump("The data", data, buffers=buffers)))

    def pack_input(self, value: Any, subject: str) -> bytes:
        """One trial's own input, in the format of data."""
        buffers = mapped.Buffers()
        return b"".join(buffers.after(self._dump(subject, value, buffers=buffers)))

    def _file(self) -> str | None:
        return self._script.file if self._script else self._main.get("__file__")

    def _require_guard(self) -> None:
        line = calling_line()
        if self._script is None or line is None or self._script.is_guarded(line):
            return
        settings = [statement for statement in self._script.settings if (statement.end_lineno or 0) < line]
        if settings or self._digester.main_names or self._digester.main_code:
            raise TaskError(
                f"{self._script.file}, line {line}: run_folds() is reached outside a __main__ guard. Each trial "
                "runs the script's top level again, and would start a run of its own. Put the call under:\n\n"
                '    if __name__ == "__main__":'
            )
        self._script = None  # a trial needs nothing of it

    def _require_importable(self, finder: ModuleFinder) -> None:
        for name in sorted(self._digester.modules - {"__main__"}):
            file = getattr(sys.modules.get(name), "__file__", None)
            if is_project_file(file) and finder.find(name.partition(".")[0]) is None:
                raise TaskError(
                    f"The task needs the module {name!r} ({file}), which a new process could not import. "
                    "Put its folder on sys.path."
                )

    def _submodules(self) -> list[str]:
        """`import a.b` under the guard binds only `a`, so a trial would lack `a.b`."""
        attributes = {name for code in self._digester.main_code for one in nested_code(code) for name in one.co_names}
        queue = [value.__name__ for value in self._values.values() if isinstance(value, types.ModuleType)]
        found: list[str] = []
        while queue:
            package = queue.pop()
            inner = [name for name in (f"{package}.{one}" for one in sorted(attributes)) if sys.modules.get(name)]
            found += inner
            queue += inner
        return found

    def _notebook_cells(self) -> dict[str, list[str]]:
        """The source of code that has no file, so that a trial's traceback can show its lines."""
        cells = {}
        for file in sorted({code.co_filename for code in self._digester.main_code}):
            if not os.path.exists(file) and (lines := linecache.getlines(file)):
                cells[file] = lines
        return cells

    def _why_unsendable(self, value: Any) -> Exception | None:
        try:
            _Pickler(_Discard(), self, {}).dump(value)
        except Exception as error:
            return error
        return None

    def _dump(self, subject: str, *values: Any, buffers: mapped.Buffers | None = None) -> bytes:
        buffer = io.BytesIO()
        pickler = _Pickler(buffer, self, secrets_in_environment(), buffers)
        try:
            for value in values:
                pickler.dump(value)
        except Exception as error:
            raise TaskError(self._explain(subject, error, values[-1])) from None
        return buffer.getvalue()

    def _explain(self, subject: str, error: Exception, whole: Any) -> str:
        suspects = [*captured_by(whole).items(), *self._values.items(), *self._digester.named_values]
        suspects += getattr(getattr(whole, "__self__", whole), "__dict__", {}).items()
        culprit = "it"
        # Functions and classes come last: they fail because of a value that they hold, which is the one to name.
        for name, value in sorted(suspects, key=lambda pair: isinstance(pair[1], (type, types.FunctionType))):
            reason = self._why_unsendable(value)
            if reason and str(reason) == str(error):
                culprit = f"{name!r} (of type {type(value).__name__})"
                break
        return (
            f"{subject} cannot be sent to a new process, because {culprit} cannot be pickled: {error}. "
            "Create locks, open files, connections and generators inside the task."
        )


def _is_plain_in(reached: Globals, name: str, value: Any) -> bool:
    """Whether `Globals` has seen this simple value, and left it to each trial to make."""
    return name in reached.followed and isinstance(value, (str, int, float, tuple, PurePath))


def _task_code(task: Any, digester: Digester) -> Code:
    """The first part covers the others, which are there so that a refusal can say what in the task has changed."""
    code = {"task": CodePart(digester.digest(task))}
    values = digester.values_in(task)
    if not isinstance(task, (str, types.FunctionType)):  # a comparison does not list the parts that are new
        code["captured values (added or removed)"] = CodePart(syntax.short_hash(*sorted(map(str, values))))
    for name, value in values.items():
        if digester.digest(value) != code["task"].digest:
            code[f"captured value {name}"] = CodePart(digester.digest(value))
    return code


def _is_plain(data: Any) -> bool:
    """A quick way past a long list of paths and numbers, or a large array."""
    if type(data) is np.ndarray:
        return not data.dtype.hasobject

    class Plain(pickle.Pickler):  # pickle asks this method about everything but built-in scalars and containers
        def reducer_override(self, value: Any) -> Any:
            raise TypeError

    try:
        Plain(_Discard(), protocol=4).dump(data)
    except Exception:
        return False
    return True
