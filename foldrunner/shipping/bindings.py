"""What a module's source says of the names that it binds, whether as variables, attributes or keys.

The caller's values show what the settings are. This only adds which of them are each process's own, such as a
device or a timestamp, and must stay as the trial makes them.
"""

from __future__ import annotations

import ast
import functools
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator

from foldrunner.shipping import syntax
from foldrunner.shipping.load import is_guard

# What these give belongs to the machine, the process or the moment, so a trial has to ask for itself.
OF_THE_PLACE = {"is_available", "device_count", "current_device", "cpu_count", "gethostname", "getpid"}
OF_THE_ENVIRONMENT = {"environ", "getenv"}
_OF_THE_PROCESS = {
    *OF_THE_PLACE,
    *OF_THE_ENVIRONMENT,
    *("time", "time_ns", "perf_counter", "monotonic", "now", "today", "strftime", "uuid1", "uuid4", "urandom"),
    *("random", "randint", "rand", "randn", "default_rng", "secrets", "tempfile", "mkdtemp", "gettempdir"),
    *("socket", "platform", "psutil", "sched_getaffinity", "get_device_properties", "is_bf16_supported"),
    *("get_num_threads", "get_rank", "current_trial", "exists", "is_dir", "isdir", "__name__"),
}
_NOT_LITERAL = object()


def words_of(node: ast.AST) -> set[str]:
    return {getattr(inner, "id", None) or getattr(inner, "attr", "") for inner in ast.walk(node)} - {""}


class Bindings:
    def __init__(self, tree: ast.Module) -> None:
        # By a function or under the guard, on something else: `CFG.lr = 1` gives {"lr": {"CFG"}}, and a global "".
        self.stored: dict[str, set[str]] = defaultdict(set)
        self.imported_from: dict[str, str] = {}  # the top-level package of each name; "" for a relative import
        self.words = words_of(tree)
        self.attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        self._made_from: dict[str, list[ast.AST]] = defaultdict(list)
        self._conditions: dict[str, set[str]] = defaultdict(set)
        for statement in tree.body:
            self._read(statement, set(), is_later=is_guard(statement))
        self._words = {
            name: self._conditions[name].union(*map(words_of, nodes)) for name, nodes in self._made_from.items()
        }
        self.of_the_process = self.depending_on(_OF_THE_PROCESS)

    def _read(self, node: ast.AST, conditions: set[str], is_later: bool, in_function: bool = False) -> None:
        for name, value, holder in _bound_by(node):
            if holder and is_later:
                self.stored[name].add(holder)
            elif not is_later or (in_function and not _is_plain_assignment(node)):
                self._made_from[name].append(value)
                self._conditions[name] |= conditions
        for name in node.names if isinstance(node, ast.Global) else ():
            self.stored[name].add("")
        for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
            package = "" if getattr(node, "level", 0) else getattr(node, "module", alias.name).partition(".")[0]
            self.imported_from[alias.asname or alias.name.partition(".")[0]] = package
        if isinstance(node, (ast.If, ast.While)):
            conditions = conditions | words_of(node.test)
        is_function = isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))
        for child in ast.iter_child_nodes(node):
            self._read(child, conditions, is_later or is_function, in_function or is_function)

    def binds(self, name: object) -> bool:
        return name in self._made_from

    def is_only_imported(self, name: str) -> bool:
        return len(self._made_from[name]) == 1

    def depending_on(self, words: Collection[str]) -> set[str]:
        found: set[str] = set()
        fresh = set(words)
        while fresh := {name for name, own in self._words.items() if own & fresh} - found:
            found |= fresh
        return found

    def literals(self, name: object) -> list[object] | None:
        """The values that the source gives this name, or `None` if any of them is computed."""
        values = [_literal(node) for node in self._made_from.get(str(name), ())]
        return None if any(value is _NOT_LITERAL for value in values) else values

    def edited_in(self, new: Bindings) -> set[str]:
        """The names that may get another value in the new text."""
        edited = {
            name
            for name in {*self._made_from, *new._made_from}
            if syntax.syntax_digest(self._made_from.get(name, ())) != syntax.syntax_digest(new._made_from.get(name, ()))
        }
        return edited | new.depending_on(edited)


def _is_plain_assignment(node: ast.AST) -> bool:
    targets = getattr(node, "targets", [getattr(node, "target", None)])
    return all(isinstance(target, (ast.Name, ast.Tuple)) for target in targets)


def _last_name(node: ast.AST | None) -> str | None:
    """`c`, of `a.b.c` and of `a["b"]["c"]`."""
    key = getattr(getattr(node, "slice", None), "value", None)
    name = getattr(node, "id", None) or getattr(node, "attr", None) or key
    return name if isinstance(name, str) else None


def _bound_by(node: ast.AST) -> Iterator[tuple[str, ast.AST, str | None]]:
    """Each name, what it is made from, and the name of the object that holds it, unless that is `self`."""
    if isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)) and node.value:
        value = node if isinstance(node, ast.AugAssign) else node.value
        for target in getattr(node, "targets", None) or [node.target]:  # type: ignore[union-attr]
            for one in target.elts if isinstance(target, (ast.Tuple, ast.List)) else [target]:
                is_own = isinstance(one, ast.Name) or syntax.root_name(one) == "self"
                if name := _last_name(one):
                    yield name, value, None if is_own else _last_name(getattr(one, "value", None)) or "?"
    elif isinstance(node, ast.Dict):
        for key, value in zip(node.keys, node.values, strict=True):
            if isinstance(key, ast.Constant) and isinstance(key.value, str):
                yield key.value, value, None
    elif isinstance(node, ast.keyword) and node.arg:
        yield node.arg, node.value, None
    elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
        yield node.name, node, None
    elif isinstance(node, ast.ClassDef):
        yield node.name, ast.Pass(), None  # its attributes speak for themselves
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0], ast.Name(node.name), None
    elif isinstance(node, (ast.For, ast.withitem)):
        target = node.target if isinstance(node, ast.For) else node.optional_vars
        for name in words_of(target) if target else ():
            yield name, node.iter if isinstance(node, ast.For) else node.context_expr, None


def _literal(node: ast.AST) -> object:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return _NOT_LITERAL


@functools.lru_cache(maxsize=4096)
def bindings_of(source: bytes | str) -> Bindings:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return Bindings(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError):
        return Bindings(ast.Module([], []))
