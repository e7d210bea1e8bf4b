"""Packs a task and its data for another process, and says what their results depend on.

cloudpickle does the pickling. This adds what it lacks: the caller's state, file names for tracebacks, arrays that
trials can map instead of copy, and the environment's secrets kept out of the stored bytes.
"""

from __future__ import annotations

import argparse
import io
import linecache
import os
import pickle
import sys
import types
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle
import numpy as np

from foldrunner.core.store import mapped
from foldrunner.core.store.records import Code, CodePart
from foldrunner.core.store.usage_files import Value
from foldrunner.core.system.project import is_project_file, project_root
from foldrunner.errors import TaskError
from foldrunner.shipping import served, sources, syntax
from foldrunner.shipping.callers import uses_after_the_call
from foldrunner.shipping.digest import Digester, is_found_by_name, is_in_main, secrets_in_environment
from foldrunner.shipping.environment import RUN_OPTIONS
from foldrunner.shipping.fresh import Description, Reader, Request, describe_fresh_import, is_replayed
from foldrunner.shipping.functions import nested_code, words_in
from foldrunner.shipping.load import MainModule, Preamble, Route, captured_by, closure_of, fill_function, new_function
from foldrunner.shipping.lost_writes import Path, Use, values_in_reach
from foldrunner.shipping.measure import VALUE, Difference, Slot
from foldrunner.shipping.script import Script, assigned_places, calling_line
from foldrunner.shipping.sources import ModuleFinder
from foldrunner.shipping.switches import SWITCHES, read_switches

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
class Measured:
    """What the caller had at the call, beside the task's code."""

    values: dict[str, Value] = field(default_factory=dict)  # of the script and the modules, by label
    switches: dict[str, str] = field(default_factory=dict)  # the digests of libraries' switches, by label
    words: set[str] = field(default_factory=set)  # of the code that is sent by value, and so is in no file that runs
    spare_functions: dict[str, str] = field(default_factory=dict)  # the digests of the script's that nothing names
    sent: list[str] = field(default_factory=list)  # the names of what differs from a fresh import
    used_later: list[str] = field(default_factory=list)  # the labels of what the caller uses after the call
    holds_paths: bool = False


@dataclass(frozen=True)
class Packed:
    task: mapped.Chunks
    data: mapped.Chunks | None
    code: Code
    script: Script | None  # that trials replay
    measured: Measured


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles for a trial. Given a `difference`, it refers to the objects that stay the trial's own by their routes."""

    def __init__(
        self, file: Any, packer: Packer, buffers: mapped.Buffers | None = None, difference: Difference | None = None
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers.take if buffers else None)
        self.routes: dict[Route, int] = {}
        self.copied: dict[int, Any] = {}  # by id
        self.reader: Reader | None = None  # while set, the functions of the user's modules keep those as their globals
        self._maps = buffers is not None and difference is None  # a task's tensors keep their devices
        self._packer = packer
        self._difference = difference
        self._secrets = secrets_in_environment()

    def persistent_id(self, value: Any) -> str | int | None:
        """Stores a secret as its variable's name, `os.environ` as "", and a trial's own object as a route's number."""
        if type(value) is str:
            return self._secrets.get(value)
        if value is os.environ:
            return ""
        if self._difference:
            if route := self._difference.route_to(value):
                return self.routes.setdefault(route, len(self.routes))
            self.copied[id(value)] = value
        return None

    def reducer_override(self, value: Any) -> Any:
        if served.must_stay(value):
            return served.reduce_staying(value)
        if isinstance(value, (type, types.FunctionType)) and self._packer.is_replayed(value):
            return NotImplemented
        if isinstance(value, types.FunctionType):
            is_patch = bool(self._difference and self._difference.is_a_patch(value))
            home = "__main__" if self._packer.sends_main and is_in_main(value) else None
            if self.reader and (is_patch or not is_found_by_name(value)):
                home = home or self.reader.home_of(value)
            if home:
                state = ({name: getattr(value, name) for name in _FUNCTION_ATTRIBUTES}, closure_of(value))
                return new_function, (value.__code__, home), state, None, None, fill_function
            if is_patch:  # by its name, a trial would find the function that it has replaced
                return self._dynamic_function_reduce(value)
        if isinstance(value, type) and self._difference and self._difference.is_a_patch(value):
            return cloudpickle.cloudpickle._dynamic_class_reduce(value)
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
    """Packs the task of one call, and then its `prepare`. Both share one fresh import.

    Args:
        sends_main: `False` where the receiver has a `__main__` of its own, as a command has. Nothing is measured then.
        in_inputs: What will travel in the trials' inputs. A trial gets the globals that its classes and functions use.
    """

    _new_explorer: Callable[..., Digester] = Digester  # finds what must be sent
    _new_counter: Callable[..., Digester] = Digester  # gives the digests that are compared

    def __init__(self, script: Script | None, *, sends_main: bool = True, in_inputs: Any = None) -> None:
        self.sends_main = sends_main
        self._in_inputs = in_inputs
        self._callers_script = script
        self._script = script  # `None` also if trials need nothing of it
        self._root = project_root(os.path.dirname(script.file) if script else os.getcwd())
        self._main = vars(sys.modules["__main__"])
        self._digester = Digester(self.is_replayed, self._root)  # it notes the modules and globals that a trial needs
        self._fresh: tuple[Request, Description] | None = None

    def is_replayed(self, value: Any) -> bool:
        return self._script is not None and is_replayed(value, self._script.rebuilt)

    def pack(self, task: Any, data: Any, finder: ModuleFinder, *, with_data: bool = True) -> Packed:
        """Packs a callable or a `module:function` name. `with_data=False` sends only what the data's classes need."""
        self._script = self._callers_script
        self._digester = digester = self._new_explorer(self.is_replayed, self._root)
        digester.digest(task)
        task_names = set(digester.main_names)
        if not is_plain(data):
            digester.digest(data)  # for the classes and functions in it
        digester.digest(self._in_inputs)
        self._require_guard()
        script, package = self._script, self._main.get("__package__")
        if script and script.is_outdated:
            raise TaskError(
                f"{script.file} was edited after this program started, so trials would run a mixture of both "
                "versions. Start it again. Once the call has begun, edits are harmless."
            )
        parent_only = script.parent_only(task_names) if script else []
        if script:
            digester.modules |= syntax.modules_imported(script.replayed, package)
        if isinstance(task, str):
            digester.modules.add(task.partition(":")[0])

        reader, fresh = self._import_afresh(finder)
        difference = Difference(reader, fresh, assigned_places(parent_only))
        named = self._measure(difference, reader, fresh, syntax.words_of(parent_only))
        self._require_importable(finder)
        submodules = self._submodules(difference)
        code = finder.project_code([*digester.modules, *submodules])
        self._refuse_unsendable(difference, named, code)

        if script:
            script.check_library_settings(parent_only, task_names, self._words_of_the_trial(code))

        counting = self._new_counter(self.is_replayed, self._root, self._unread_arguments(code))
        values = self._counted(difference.values(counting, syntax.words_of(parent_only)), counting.unread)
        code |= _task_code(self._as_counted(task), counting) | _globals_code(values, named)
        spare_functions = {}
        if script:
            counted_names = script.counted_names(digester.main_names)
            code |= script.code(counted_names)
            spare_functions = script.spare_functions(counted_names)
        switches = read_switches()
        sent = sorted({slot.name for slot in difference.sent()})
        uses = self._uses(task, self._values_in_reach(task, named, code)) if self.sends_main else []
        measured = Measured(values, _switch_digests(switches, counting), digester.words, spare_functions, sent)
        measured = replace(measured, used_later=[use.label for use in uses], holds_paths=digester.has_met_paths)
        payload = self._payload(task, difference, reader, Preamble(self._main_module(), switches, submodules, [], uses))
        return Packed(payload, self.pack_data(data) if with_data else None, code, script, measured)

    def _as_counted(self, task: Any) -> Any:
        return task

    def _values_in_reach(self, task: Any, named: set[str], code: Code) -> dict[Path, Any]:
        """Returns the values that the task could change."""
        assert self._fresh
        places = [("__main__", name) for name in sorted((named | self._script_words()) & self._main.keys())]
        for module in self._fresh[0].modules:
            if sources.module_label(module) in code:
                places += [(module, name) for name in vars(sys.modules[module])]
        return values_in_reach(task, [place for place in places if not place[1].startswith("__")])

    def _uses(self, task: Any, values: dict[Path, Any]) -> list[Use]:
        return uses_after_the_call(task, values)

    def _import_afresh(self, finder: ModuleFinder) -> tuple[Reader, Description]:
        script, modules = self._script, {}
        if self.sends_main:
            modules = sources.imported_project_files(finder.project_code(self._digester.modules))
        names = script.names_to_describe() | self._digester.main_names if script else set()
        request = Request(
            self._main_module(),
            names,
            script.rebuilt if script else set(),
            modules,
            self._root,
            [os.path.abspath(entry) for entry in sys.path],
            list(sys.argv),
        )
        if self._fresh is None or not self._fresh[0].covers(request):
            self._fresh = (request, describe_fresh_import(request))
        return Reader(self._fresh[0]), self._fresh[1]

    def _measure(self, difference: Difference, reader: Reader, fresh: Description, parent_words: set[str]) -> set[str]:
        """Walks the modules, and the script's globals that the trial's code names. Returns the names of those."""
        for name in sorted(fresh.modules.keys() - fresh.late - {"__main__"}):
            difference.walk_module(name)
        late, walked = sorted(fresh.late), set[str]()
        named = self._named_globals()
        while True:
            wanted = named | self._read_by_spare_functions(fresh, parent_words)
            difference.walk_module("__main__", wanted - walked)
            walked |= wanted
            while late:  # last, so that no route needs such a module if there is another
                difference.walk_module(late.pop(0))
            difference.settle(lambda value: self._copied_by(value, difference, reader))
            for slot in difference.sent():
                self._digester.digest(slot.value)  # a function among them names further globals
            named = self._named_globals()
            if named <= walked:
                return named

    def _named_globals(self) -> set[str]:
        digester, script = self._digester, self._script
        if not self.sends_main:
            return set()
        if script is None:
            return set(digester.main_names)
        counted = script.counted_names(digester.main_names)
        code = script.counted_code(counted)
        digester.main_code.append(code)
        names = digester.main_names | syntax.globals_read_when_called(code) | script.classes
        if script.is_dynamic(counted):
            names |= counted | {word for inner in nested_code(code) for word in inner.co_consts if type(word) is str}
        return names

    def _read_by_spare_functions(self, fresh: Description, parent_words: set[str]) -> set[str]:
        """Returns the top level's globals that a function reads which nothing names, as a config file may name it."""
        if self._script is None:
            return set()
        spare = self._script.spare_functions(self._script.counted_names(self._digester.main_names) | parent_words)
        return self._script.read_by_functions(spare) & (fresh.modules["__main__"].parts or {}).keys()

    def _copied_by(self, value: Any, difference: Difference, reader: Reader) -> dict[int, Any]:
        pickler = _Pickler(_Discard(), self, difference=difference)
        pickler.reader = reader
        pickler.dump(value)
        return pickler.copied

    def _refuse_unsendable(self, difference: Difference, named: Collection[str], modules: Code) -> None:
        """Refuses a value that cannot be pickled, if the caller has put it where the trial's code looks."""
        for slot in difference.slots:
            if slot.error is None or not (slot.is_assigned or _is_a_new_global(slot)):
                continue
            if slot.route[0] == "__main__" and slot.route[1] not in named:
                continue
            if slot.route[:-1] == ("__main__",) or slot.key in self._words_of_the_trial(modules):
                raise TaskError(_cannot_send("The task", _described(slot.name, slot.value), slot.error))
        for slot in difference.slots:
            if slot.error and difference.has_assigned_part(slot) and slot.key in self._words_of_the_trial(modules):
                raise TaskError(
                    f"What your script sets on {slot.name} cannot reach the trials, as that cannot be pickled: "
                    f"{slot.error}. Set it at the script's top level or in the task."
                )

    def _words_of_the_trial(self, modules: Code) -> set[str]:
        """Returns the names that the script's counted code and the functions of the project's modules use."""
        words = self._script_words()
        for part in modules.values():
            words |= sources.words_in_functions(str(part.path))
        return words

    def _script_words(self) -> set[str]:
        nested = (inner for code in self._digester.main_code for inner in nested_code(code))
        return self._digester.words.union(*map(words_in, nested))

    def _unread_arguments(self, modules: Code) -> set[str]:
        """Returns the attributes of parsed arguments that only serve as options of the run."""
        unread = RUN_OPTIONS | (self._script.options_given() if self._script else set())
        unread -= self._script_words()
        for part in modules.values():
            unread -= sources.attributes_in(str(part.path))
        return unread

    def _counted(self, values: dict[str, Value], unread: Collection[str]) -> dict[str, Value]:
        """Leaves out the attributes of the script's parsed arguments that the trial's code does not read."""
        left_out = set()
        for name, namespace in self._main.items():
            if type(namespace) is argparse.Namespace:
                read = {word for code in self._digester.main_code for word in syntax.attributes_read(code, name)}
                is_passed_on = not read <= vars(namespace).keys()
                unused = vars(namespace).keys() & set(unread) if is_passed_on else vars(namespace).keys() - read
                if read:  # else a spare function or a computed name leads to it, and any attribute may be read
                    left_out |= {f"{VALUE}{name}.{attribute}" for attribute in unused}
        return {label: value for label, value in values.items() if label not in left_out}

    def _main_module(self) -> MainModule:
        script, package = self._script, self._main.get("__package__")
        file = script.file if script else self._main.get("__file__")
        return MainModule(script.source if script else None, file, package, self._notebook_cells())

    def _payload(self, task: Any, difference: Difference, reader: Reader, preamble: Preamble) -> mapped.Chunks:
        body, buffers = io.BytesIO(), mapped.Buffers()
        pickler = _Pickler(body, self, buffers, difference)
        try:
            pickler.reader = reader
            pickler.dump(difference.edits())
            pickler.reader = None
            pickler.dump(task)
        except Exception as error:
            raise TaskError(self._explain("The task", error, task)) from None
        head = self._dump("The task", replace(preamble, routes=list(pickler.routes)))
        return list(buffers.after(head + body.getvalue()))

    def pack_data(self, data: Any) -> mapped.Chunks | None:
        buffers = mapped.Buffers()
        return None if data is None else list(buffers.after(self._dump("The data", data, buffers=buffers)))

    def pack_input(self, value: Any, subject: str) -> bytes:
        """One trial's own input, in the format of data."""
        buffers = mapped.Buffers()
        return b"".join(buffers.after(self._dump(subject, value, buffers=buffers)))

    def _require_guard(self) -> None:
        line = calling_line()
        if self._script is None or line is None or self._script.is_guarded(line):
            return
        if self._script.has_effects_before(line) or self._digester.main_names or self._digester.main_code:
            raise TaskError(
                f"{self._script.file}, line {line}: the call is reached outside a __main__ guard. Each trial "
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

    def _submodules(self, difference: Difference) -> list[str]:
        """Returns the submodules that the script's code uses. `import a.b` under the guard binds only `a`."""
        attributes = {name for code in self._digester.main_code for one in nested_code(code) for name in one.co_names}
        queue = [slot.value.__name__ for slot in difference.sent() if isinstance(slot.value, types.ModuleType)]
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
            _Pickler(_Discard(), self).dump(value)
        except Exception as error:
            return error
        return None

    def _dump(self, subject: str, value: Any, buffers: mapped.Buffers | None = None) -> bytes:
        buffer = io.BytesIO()
        try:
            _Pickler(buffer, self, buffers).dump(value)
        except Exception as error:
            raise TaskError(self._explain(subject, error, value)) from None
        return buffer.getvalue()

    def _explain(self, subject: str, error: Exception, whole: Any) -> str:
        suspects = [*captured_by(whole).items(), *self._digester.named_values]
        suspects += getattr(getattr(whole, "__self__", whole), "__dict__", {}).items()
        culprit = "it"
        # Functions and classes come last: they fail because of a value that they hold, which is the one to name.
        for name, value in sorted(suspects, key=lambda pair: isinstance(pair[1], (type, types.FunctionType))):
            reason = self._why_unsendable(value)
            if reason and str(reason) == str(error):
                culprit = _described(name, value)
                break
        return _cannot_send(subject, culprit, error)


def _described(name: str, value: Any) -> str:
    return f"{name!r} (of type {type(value).__name__})"


def _cannot_send(subject: str, culprit: str, error: Exception) -> str:
    cause = f"{subject} cannot be sent to a new process, because {culprit} cannot be pickled: {error}"
    if isinstance(error, TaskError):  # it says what to do
        return cause
    return f"{cause}. Create locks, open files, connections and generators inside the task."


def _is_a_new_global(slot: Slot) -> bool:
    return slot.node is None and slot.route[:-1] == ("__main__",)


def _switch_digests(switches: dict[str, Any], digester: Digester) -> dict[str, str]:
    return {
        f"the switch {name}": digester.digest(switches.get(name, switch.default))
        for name, switch in SWITCHES.items()
        if not name.endswith(("set_start_method", "set_sharing_strategy"))  # these change no number
    }


def _globals_code(values: dict[str, Value], named: Collection[str]) -> Code:
    """Counts what the script sets for its task as code, so that queued trials and prunings are held to it too."""
    code = {}
    for label, value in values.items():
        name = label.removeprefix(VALUE).partition(".")[0]
        is_a_module = isinstance(vars(sys.modules["__main__"]).get(name), types.ModuleType)
        is_an_option = label.rpartition(".")[2] in RUN_OPTIONS
        if value.origin == "set" and name in named and not is_a_module and not is_an_option:
            code[label] = CodePart(value.digest)
    return code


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


def is_plain(data: Any) -> bool:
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
