"""The caller's script: which part a trial replays, and which part runs in the parent only.

A trial runs the script's top level again, as a child of multiprocessing does, and skips what is under the guard.
"""

from __future__ import annotations

import ast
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

from foldrunner.core.store.records import Code, CodePart
from foldrunner.core.system.processes import own_start_time
from foldrunner.core.system.project import is_project_file
from foldrunner.errors import warn
from foldrunner.shipping import syntax
from foldrunner.shipping.bindings import words_of
from foldrunner.shipping.digest import Digester
from foldrunner.shipping.load import is_guard
from foldrunner.shipping.switches import SWITCHES
from foldrunner.shipping.variables import RUN_OPTIONS

OF_THE_SCRIPT = " of the script"
_PLAIN_BASES = {"dataclass", "dataclasses", "enum", "Enum", "IntEnum", "Exception", "NamedTuple", "TypedDict", "typing"}


class Script:
    def __init__(self, file: str, source: str) -> None:
        self.file = file
        self.source = source
        self.replayed: list[ast.stmt] = []
        self.guarded: list[ast.stmt] = []
        tree = ast.parse(source, file)
        self.digest = syntax.syntax_digest(tree.body)
        for statement in tree.body:
            if isinstance(statement, ast.If) and is_guard(statement):
                replayed, guarded = statement.orelse, statement.body
                if _true_on_import(statement.test):
                    replayed, guarded = guarded, replayed
                self.replayed += replayed
                self.guarded += guarded
            else:
                self.replayed.append(statement)

        self.imported = {name for statement in self.replayed for name in syntax.imported_names(statement)}
        self._functions = {node.name: node for node in self.replayed if isinstance(node, ast.FunctionDef)}
        self.definitions = {node.name for node in self.replayed if isinstance(node, syntax.Definition)}
        self._words: dict[str, set[str]] = {}
        self._makers: dict[str, list[ast.stmt]] = defaultdict(list)
        self.settings: list[ast.stmt] = []
        self._sort_replayed()
        self._read_by = functools.cache(lambda name: self.names_read(self._makers.get(name, [])))
        self._rebound = {name for statement in self.guarded for name in syntax.bound_names(statement)}
        self._rebound |= syntax.declared_global(tree)

    def _sort_replayed(self) -> None:
        """A statement either helps to make a name, or is a setting such as `torch.set_num_threads(2)`."""
        bound = {name for statement in self.replayed for name in syntax.bound_names(statement)}
        variables = bound - self.imported - self._functions.keys()
        for statement in self.replayed:
            roots = {syntax.root_name(effect) or "" for effect in syntax.effects(statement)} - {"print"}
            if roots - variables or self._calls_a_setup(statement):
                self.settings.append(statement)
            for name in syntax.bound_names(statement) | (roots & variables) | _star_imported(statement):
                self._makers[name].append(statement)

    def _calls_a_setup(self, statement: ast.stmt) -> bool:
        """As in `device = setup(0)`, where the function also changes a library's state."""
        called = {syntax.root_name(node) for node in syntax.in_scope(statement) if isinstance(node, ast.Call)}
        functions = [function for name, function in self._functions.items() if name in called]
        return any(syntax.root_name(effect) in self.imported for effect in self.effects(functions))

    def rebuilds(self, name: str) -> bool:
        """Whether a replay binds this name, and nothing that runs in the parent alone binds it again."""
        return name in self._makers and name not in self._rebound

    def makers(self, name: str) -> list[ast.stmt]:
        return self._makers[name]

    def is_guarded(self, line: int) -> bool:
        return any(statement.lineno <= line <= (statement.end_lineno or line) for statement in self.guarded)

    def names_read(self, statements: list[ast.stmt]) -> set[str]:
        return syntax.globals_read(self.compile(statements))

    def compile(self, statements: list[ast.stmt]) -> types.CodeType:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has said it all when it compiled the script
            return compile(ast.Module(statements, []), self.file, "exec", dont_inherit=True)

    def words(self, statements: Iterable[ast.stmt]) -> set[str]:
        """The names and attributes that these statements mention."""
        return {word for statement in statements for word in words_of(statement)}

    def words_behind(self, name: str) -> set[str]:
        """Those of the statements that make this name, and of the ones that make those, and so on."""
        if name not in self._words:
            words, fresh = set[str](), {name}
            while fresh:
                fresh = self.words(node for word in fresh for node in self._makers.get(word, ())) - words
                words |= fresh
            self._words[name] = words
        return self._words[name]

    def parent_only(self, task_functions: Collection[str], on_the_stack: Collection[str]) -> list[ast.stmt]:
        """The guarded statements and the functions that they reach, other than through the task."""
        statements = [_without_harmless_reads(statement) for statement in self.guarded]
        seen = set(task_functions)
        while fresh := ({*self.names_read(statements), *on_the_stack} & self._functions.keys()) - seen:
            seen |= fresh
            statements += [_without_harmless_reads(self._functions[name]) for name in sorted(fresh)]
        return statements

    def effects(self, statements: Iterable[ast.stmt]) -> Iterator[ast.expr]:
        for statement in statements:
            for inner in statement.body if isinstance(statement, ast.FunctionDef) else [statement]:
                yield from syntax.effects(inner)

    def warn_of_lost_settings(self, parent_only: Iterable[ast.stmt], task_names: Collection[str]) -> None:
        """A library's state is sent only as far as `SWITCHES` knows it."""
        sent = {name.rpartition(".")[2] for name in SWITCHES} | {"allow_tf32", "set_detect_anomaly"}
        also_in_trials = {name for task_name in task_names for name in (task_name, *self.names_behind(task_name))}
        for effect in self.effects(one for one in parent_only if getattr(one, "name", None) not in also_in_trials):
            root = syntax.root_name(effect) or ""
            module = getattr(sys.modules["__main__"], root, None)
            if root not in self.imported or not isinstance(module, types.ModuleType) or module in (sys, os):
                continue
            name = getattr(getattr(effect, "func", effect), "attr", "")
            if (
                name in sent
                or module.__name__.startswith("matplotlib")
                or is_project_file(vars(module).get("__file__"))
            ):
                continue
            is_setter = name == "basicConfig" or (root in ("torch", "sklearn") and name.startswith("set_"))
            if is_setter or not isinstance(effect, ast.Call):
                warn(
                    f"{self.file}, line {effect.lineno}: {ast.unparse(effect)} is set in the parent only. "
                    "For trials to have it, move it to the script's top level or into the task."
                )

    def parts_if_run(self) -> Code:
        """Each function and class with all that it is made from. A registry or getattr may lead a trial to any."""
        code = {}
        for node in self.replayed:
            if isinstance(node, syntax.Definition):
                names = sorted({node.name} | self.names_behind(node.name))
                digest = syntax.syntax_digest(
                    maker
                    for name in names
                    for maker in self._makers.get(name, ())
                    if not isinstance(maker, (ast.Import, ast.ImportFrom))
                )
                kind = "class" if isinstance(node, ast.ClassDef) else "function"
                pieces = {"": digest} if _is_used_without_running(node) else None
                code[f"{kind} {node.name}{OF_THE_SCRIPT}"] = CodePart(digest, pieces=pieces, if_run=True)
        return code

    def names_behind(self, name: str) -> set[str]:
        """Unlike `words_behind`, only the globals: not attributes and locals that share a name with one."""
        names, fresh = set[str](), {name}
        while fresh:
            fresh = {read for one in fresh for read in self._read_by(one)} - names
            names |= fresh
        return names

    def options_given(self) -> set[str]:
        """The attributes that its calls pass as options which may change, as in `n_jobs=args.workers`."""
        calls = [node for statement in (*self.replayed, *self.guarded) for node in ast.walk(statement)]
        keywords = [one for node in calls if syntax.is_run_folds_call(node) for one in getattr(node, "keywords", ())]
        return {word for keyword in keywords if keyword.arg in RUN_OPTIONS for word in words_of(keyword.value)}


def _is_used_without_running(node: ast.stmt) -> bool:
    """A class that is only settings, and that a decorator or a base class may have registered."""
    if not isinstance(node, ast.ClassDef) or any(isinstance(one, ast.FunctionDef) for one in node.body):
        return False
    return any(syntax.root_name(one) not in _PLAIN_BASES for one in (*node.decorator_list, *node.bases))


def _star_imported(statement: ast.stmt) -> set[str]:
    if not (isinstance(statement, ast.ImportFrom) and statement.names[0].name == "*" and not statement.level):
        return set()
    main, theirs = vars(sys.modules["__main__"]), getattr(sys.modules.get(statement.module or ""), "__dict__", {})
    return {name for name, value in theirs.items() if name[0] != "_" and main.get(name, main) is value}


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
    """`None` in a notebook or a shell, and under an installed program such as pytest."""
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
    if (
        running
        and os.path.getctime(file) > own_start_time() - 1
        and _instructions(running.f_code) != _instructions(on_disk)
    ):
        warn(f"{file} was edited after this program started. Trials run it as it is now: start it again to be sure.")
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
