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

from foldrunner.capture import syntax
from foldrunner.system.project import is_project_file
from foldrunner.worker.payload import is_guard

_TORCH_SETTERS = ("set_", "use_deterministic")
_SETTERS_OF_ANY_MODULE = ("set_start_method", "basicConfig")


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
        nodes = (node for statement in statements for node in ast.walk(statement))
        return {getattr(node, "id", None) or getattr(node, "attr", "") for node in nodes}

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

    def is_lost_setting(self, effect: ast.expr) -> bool:
        """Whether it changes a module's state, which no trial will see if only the parent runs it."""
        root = syntax.root_name(effect) or ""
        module = getattr(sys.modules["__main__"], root, None)
        if root not in self.imported or not isinstance(module, types.ModuleType) or module in (sys, os):
            return False
        if not isinstance(effect, ast.Call):
            return not module.__name__.startswith("matplotlib")
        function = getattr(effect.func, "attr", "")
        return function in _SETTERS_OF_ANY_MODULE or (root == "torch" and function.startswith(_TORCH_SETTERS))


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
            return Script(file, text.read())
    except (SyntaxError, ValueError):
        return None


def calling_line() -> int | None:
    """The script's top-level line that the main thread is on; `None` once the script has run to its end."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    main = sys.modules["__main__"]
    line = None
    while frame is not None:
        code = frame.f_code
        if frame.f_globals is vars(main) and code.co_name == "<module>" and not code.co_filename.startswith("<"):
            line = frame.f_lineno
        frame = frame.f_back
    return line


def calling_functions() -> set[str]:
    """The script's functions that led here, even if only a decorator knows of them, as with click or Typer."""
    main = vars(sys.modules["__main__"])
    return {frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_globals is main}
