"""The caller's script: which part a trial replays, which part only the caller runs, and which parts count as code.

A trial runs the script's top level again, as a child of multiprocessing does, and skips what is under the guard.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import copy
import functools
import os
import sys
import threading
import tokenize
import traceback
import types
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from foldrunner.core.store.records import Code, CodePart
from foldrunner.core.system.processes import may_be_newer_than_this_process
from foldrunner.core.system.project import is_project_file
from foldrunner.errors import TaskError, warn
from foldrunner.shipping import sources, syntax
from foldrunner.shipping.digest import Digester
from foldrunner.shipping.environment import RUN_OPTIONS
from foldrunner.shipping.load import is_guard, parts_of
from foldrunner.shipping.switches import SWITCHES

_WITHOUT_EFFECT = ("builtins", "pathlib", "foldrunner")  # calling one of their classes only makes a value
_DYNAMIC = {"globals", "eval", "exec"}


class Script:
    """Sorts the top level into statements that always count, and those that count only if something names them.

    The latter are plain functions, imports, and assignments that have no other effect, such as that of a grid.
    """

    def __init__(self, file: str, source: str) -> None:
        self.file = file
        self.source = source
        self.is_outdated = False  # the caller runs an earlier text of the file
        self.replayed: list[ast.stmt] = []
        self.guarded: list[ast.stmt] = []
        tree = ast.parse(source, file)
        self.digest = syntax.syntax_digest(tree.body)  # before the marks, as in folders of formats 1 and 2
        syntax.mark_namesakes(tree)
        for statement in tree.body:
            if isinstance(statement, ast.If) and is_guard(statement):
                replayed, guarded = statement.orelse, statement.body
                if _true_on_import(statement.test):
                    replayed, guarded = guarded, replayed
                self.replayed += replayed
                self.guarded += guarded
            else:
                self.replayed.append(statement)

        self._imported = {name for statement in self.replayed for name in syntax.imported_names(statement)}
        self._functions = {node.name: node for node in self.replayed if isinstance(node, ast.FunctionDef)}
        self._bound = {name for statement in self.replayed for name in syntax.bound_names(statement)}
        self.classes = {node.name for node in self.replayed if isinstance(node, ast.ClassDef)}
        rebound = {name for statement in self.guarded for name in syntax.bound_names(statement)}
        self.rebuilt = (
            self._bound - rebound - syntax.declared_global(tree)
        )  # a replay gives these as the caller has them
        self._by_name: dict[str, list[ast.stmt]] = defaultdict(list)
        self._always: list[ast.stmt] = []
        for statement in self.replayed:
            if self._counts_only_if_named(statement):
                for name in syntax.bound_names(statement):
                    self._by_name[name].append(statement)
            elif not (syntax.is_docstring(statement) or _is_a_print(statement)):
                self._always.append(statement)

    def _counts_only_if_named(self, statement: ast.stmt) -> bool:
        if isinstance(statement, ast.FunctionDef):
            return not statement.decorator_list or statement.name in calling_functions()
        if isinstance(statement, (ast.Import, ast.ImportFrom)):
            return statement.names[0].name != "*" and not self._is_imported_for_its_effect(statement)
        if isinstance(statement, (ast.Assign, ast.AnnAssign)):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
            return all(isinstance(target, ast.Name) for target in targets) and all(map(_only_makes_a_value, calls))
        return False

    def _is_imported_for_its_effect(self, statement: ast.stmt) -> bool:
        modules = syntax.modules_imported([statement], getattr(sys.modules["__main__"], "__package__", None))
        return any(map(sources.is_project_module, modules)) and not syntax.bound_names(statement) & self._all_read

    @functools.cached_property
    def _all_read(self) -> set[str]:
        return self.names_read([*self.replayed, *self.guarded])

    def is_guarded(self, line: int) -> bool:
        return any(statement.lineno <= line <= (statement.end_lineno or line) for statement in self.guarded)

    def has_effects_before(self, line: int) -> bool:
        """Tells whether a statement above the line may set a library's state, as `torch.set_num_threads(2)` does."""
        variables = self._bound - self._imported - self._functions.keys()
        for statement in self._always:
            effects = [effect for effect in syntax.effects(statement) if not syntax.is_run_folds_call(effect)]
            roots = set(map(syntax.root_name, effects)) - variables - {"print"}
            called = {syntax.root_name(node) for node in syntax.in_scope(statement) if isinstance(node, ast.Call)}
            inside = _effects(function for name, function in self._functions.items() if name in called)
            is_effect = roots or any(syntax.root_name(effect) in self._imported for effect in inside)
            if is_effect and (statement.end_lineno or 0) < line:
                return True
        return False

    def names_read(self, statements: list[ast.stmt]) -> set[str]:
        return syntax.globals_read(self.compile(statements))

    def compile(self, statements: list[ast.stmt]) -> types.CodeType:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has said it all when it compiled the script
            return compile(ast.Module(statements, []), self.file, "exec", dont_inherit=True)

    def names_to_describe(self) -> set[str]:
        """Returns the globals that a task may need, whichever of the script's functions it runs."""
        if self.is_dynamic(self._all_read):
            return self._bound | self._all_read
        return (
            syntax.globals_read_when_called(self.compile([*self.replayed, *self.guarded]))
            | self._functions.keys()
            | self.classes
        )

    def names_behind(self, names: Collection[str]) -> set[str]:
        """Returns these names, those that their definitions read, and so on."""
        found, fresh = set[str](), set(names)
        while fresh:
            found |= fresh
            fresh = self.names_read(self._definitions(fresh)) - found
        return found

    def _definitions(self, names: Iterable[str]) -> list[ast.stmt]:
        """Returns the statements behind those of the names that count only if named, without the imports."""
        statements = [statement for name in sorted(names) for statement in self._by_name.get(name, ())]
        return [statement for statement in statements if not isinstance(statement, (ast.Import, ast.ImportFrom))]

    def counted_names(self, task_names: Collection[str]) -> set[str]:
        """Returns the globals that the task or the rest of the top level leads to."""
        names = self.names_behind({*task_names, *self.names_read(self._always)})
        if self.is_dynamic(names - {"exec"}):
            return self.names_behind(names | (self._bound - calling_functions()))
        if "exec" in names:  # mostly of a config file. A function that it calls counts as any other that runs
            return self.names_behind(names | (self._bound - self._functions.keys()))
        return names

    def is_dynamic(self, names: Collection[str]) -> bool:
        """Tells whether the code behind these names may reach a global by a computed name."""
        nodes = [node for statement in (*self._always, *self._definitions(names)) for node in ast.walk(statement)]
        has_modules = any(isinstance(node, ast.Attribute) and ast.unparse(node) == "sys.modules" for node in nodes)
        return has_modules or not _DYNAMIC.isdisjoint(names)

    def counted_code(self, names: Collection[str]) -> types.CodeType:
        """Compiles the statements that count, given the `counted_names`."""
        rest = [statement for statement in self._always if not isinstance(statement, (ast.Import, ast.ImportFrom))]
        return self.compile([*rest, *self._definitions(names)])

    def code(self, names: Collection[str]) -> Code:
        """Digests the statements that count, given the `counted_names`."""
        code, rest = {}, []
        for statement in self._always:
            if isinstance(statement, ast.ClassDef) and f"class {statement.name}" not in code:
                code[f"class {statement.name}"] = CodePart(syntax.syntax_digest([statement]))
            else:
                rest.append(statement)
        for name in self._by_name.keys() & set(names):
            statements = self._by_name[name]
            pieces = [piece for statement in statements for piece in self._pieces(statement, name)]
            code[f"{_kind_of(statements[-1])} {name}"] = CodePart(syntax.short_hash(*pieces))
        return code | {"the script's top level": CodePart(syntax.syntax_digest(rest))}

    def _pieces(self, statement: ast.stmt, name: str) -> list[str]:
        if isinstance(statement, (ast.Import, ast.ImportFrom)):  # the other names on its line are free to change
            aliases = [alias for alias in statement.names if name in syntax.imported_names(alias)]
            if isinstance(statement, ast.ImportFrom):
                return [f"{statement.level} {statement.module}", *(alias.name for alias in aliases)]
            return [alias.name for alias in aliases if alias.asname]
        return [syntax.syntax_digest([statement]), str(self._place_of(statement, name))]

    def _place_of(self, statement: ast.stmt, name: str) -> int:
        """Counts the earlier statements that bind the name, or read it as they run: moving past those is an edit."""
        earlier = self.replayed[: self.replayed.index(statement)]
        return sum(any(getattr(node, "id", None) == name for node in syntax.in_scope(other)) for other in earlier)

    def spare_functions(self, names: Collection[str]) -> dict[str, str]:
        """Digests each function that nothing names. It counts for a trial that runs it, as through a config file."""
        spare = self._functions.keys() - set(names)
        spare &= self._by_name.keys()
        return {name: syntax.syntax_digest(self._definitions(self.names_behind([name]))) for name in sorted(spare)}

    def read_by_functions(self, names: Iterable[str]) -> set[str]:
        return self.names_read([self._functions[name] for name in names])

    def parent_only(self, task_functions: Collection[str]) -> list[ast.stmt]:
        """Returns the guarded statements and the functions that they reach, other than through the task."""
        statements = [_without_harmless_reads(statement) for statement in self.guarded]
        seen, on_the_stack = set(task_functions), calling_functions()
        while fresh := ({*self.names_read(statements), *on_the_stack} & self._functions.keys()) - seen:
            seen |= fresh
            statements += [_without_harmless_reads(self._functions[name]) for name in sorted(fresh)]
        return statements

    def check_library_settings(
        self, parent_only: Iterable[ast.stmt], task_names: Collection[str], task_words: Collection[str]
    ) -> None:
        """Finds where the caller sets a library's state, which is sent only as far as `SWITCHES` knows it.

        Refuses a patch of something that the task's code names. Any other may be meant for the caller alone.
        """
        sent = {name.rpartition(".")[2] for name in SWITCHES} | {"allow_tf32", "set_detect_anomaly"}
        also_in_trials = self.names_behind(task_names)
        for effect in _effects(one for one in parent_only if getattr(one, "name", None) not in also_in_trials):
            root = syntax.root_name(effect) or ""
            module = getattr(sys.modules["__main__"], root, None)
            if root not in self._imported or not isinstance(module, types.ModuleType) or module in (sys, os):
                continue
            name = getattr(getattr(effect, "func", effect), "attr", "")
            if (
                name in sent
                or module.__name__.startswith("matplotlib")
                or is_project_file(vars(module).get("__file__"))
            ):
                continue
            is_setter = name == "basicConfig" or (root == "torch" and name.startswith("set_"))
            message = (
                f"{self.file}, line {effect.lineno}: {ast.unparse(effect)} is set in the parent only. "
                "For trials to have it, move it to the script's top level or into the task."
            )
            if not isinstance(effect, ast.Call) and name in task_words:
                raise TaskError(message)
            if is_setter or not isinstance(effect, ast.Call):
                warn(message)

    def options_given(self) -> set[str]:
        """Returns the attributes that its calls pass as options which may change, as in `n_jobs=args.workers`."""
        calls = [node for statement in (*self.replayed, *self.guarded) for node in ast.walk(statement)]
        keywords = [one for node in calls if syntax.is_run_folds_call(node) for one in getattr(node, "keywords", ())]
        return syntax.words_of(keyword.value for keyword in keywords if keyword.arg in RUN_OPTIONS)


def assigned_places(parent_only: list[ast.stmt]) -> set[tuple[int, Any]]:
    """Returns the id of the holder, and the key, of each global, attribute and item that these statements assign."""
    main = sys.modules["__main__"]
    places: set[tuple[int, Any]] = set()
    for statement in parent_only:
        is_function = isinstance(statement, ast.FunctionDef)
        names = syntax.declared_global(statement) if is_function else syntax.bound_names(statement)
        places.update((id(main), name) for name in names)
    for target in _effects(parent_only):
        if isinstance(target, (ast.Attribute, ast.Subscript)):
            with contextlib.suppress(KeyError, TypeError):
                places.add((id(_object_behind(target.value)), _key_of(target)))
    return places


def _object_behind(node: ast.expr) -> Any:
    """Follows `a.b["c"]` from the script's globals without running any code. Raises if that leads nowhere."""
    if isinstance(node, ast.Name):
        return (vars(builtins) | vars(sys.modules["__main__"]))[node.id]
    if isinstance(node, (ast.Attribute, ast.Subscript)):
        return parts_of(_object_behind(node.value))[_key_of(node)]
    raise KeyError(node)


def _key_of(node: ast.Attribute | ast.Subscript) -> Any:
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.slice.value if isinstance(node.slice, ast.Constant) else node


def _only_makes_a_value(call: ast.Call) -> bool:
    try:
        called = _object_behind(call.func)
    except (KeyError, TypeError):
        return False
    return isinstance(called, type) and called.__module__.partition(".")[0] in _WITHOUT_EFFECT


def _is_a_print(statement: ast.stmt) -> bool:
    calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
    return isinstance(statement, ast.Expr) and [ast.unparse(call.func) for call in calls] == ["print"]


def _kind_of(statement: ast.stmt) -> str:
    if isinstance(statement, (ast.Import, ast.ImportFrom)):
        return "import"
    return "function" if isinstance(statement, ast.FunctionDef) else "assignment"


def _effects(statements: Iterable[ast.stmt]) -> Iterator[ast.expr]:
    for statement in statements:
        for inner in statement.body if isinstance(statement, ast.FunctionDef) else [statement]:
            yield from syntax.effects(inner)


def _true_on_import(test: ast.expr) -> bool:
    try:
        code = compile(ast.Expression(test), "<guard>", "eval")
        return bool(eval(code, {"__name__": "__mp_main__", "__builtins__": {}}))
    except NameError:
        return False


def _without_harmless_reads(statement: ast.stmt) -> ast.stmt:
    """Naming the task, or printing a variable, changes nothing."""
    statement = copy.deepcopy(statement)
    for node in ast.walk(statement):
        if isinstance(node, ast.Call) and syntax.is_run_folds_call(node):
            node.args = node.args[1:]
            node.keywords = [keyword for keyword in node.keywords if keyword.arg not in ("task", "prepare")]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("print", "len", "repr", "str"):
            node.args = [argument for argument in node.args if not isinstance(argument, (ast.Name, ast.JoinedStr))]
    return statement


def main_script() -> Script | None:
    """Returns the caller's script, or `None` in a notebook, a shell or an installed program such as pytest."""
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", None)
    if not file or not is_project_file(file) or file.endswith((".pyc", ".ipynb", ".ipy")):
        return None
    return _read(os.path.abspath(file), id(main))


def guarded_script() -> Script | None:
    """The script, if a replay would stop short of the present call. For callers that must not ask for a guard."""
    script, line = main_script(), calling_line()
    return script if script and (line is None or script.is_guarded(line)) else None


@functools.cache
def _read(file: str, main_identity: int) -> Script | None:
    """Cached: a second call, days later, must not pick up edits that the running script does not have."""
    try:
        with tokenize.open(file) as text, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            script = Script(file, text.read())
            on_disk = compile(script.source, file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return None
    running = _top_level_frame()
    if running and may_be_newer_than_this_process(file):
        script.is_outdated = _instructions(running.f_code) != _instructions(on_disk)
    return script


def _instructions(code: types.CodeType) -> str:
    return Digester().digest(code)


def calling_line() -> int | None:
    """The script's top-level line that the main thread is on; `None` once the script has run to its end."""
    frame = _top_level_frame()
    return frame.f_lineno if frame else None


def _top_level_frame() -> types.FrameType | None:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    main, found = sys.modules["__main__"], None
    while frame is not None:
        code = frame.f_code
        if frame.f_globals is vars(main) and code.co_name == "<module>" and not code.co_filename.startswith("<"):
            found = frame
        frame = frame.f_back
    return found


def calling_functions() -> set[str]:
    """The script's functions that led here, even if only a decorator knows of them, as with click or Typer."""
    main = vars(sys.modules["__main__"])
    return {frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_globals is main}
