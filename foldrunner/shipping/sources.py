"""The user's source files that a task depends on, found without importing any of them.

Their digests tell a resume whether the code has changed. An import would run them, and load torch into the parent.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import hashlib
import inspect
import os
import re
import sys
import warnings
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from foldrunner.core.store.records import MISSING, Code, CodePart, function_label
from foldrunner.core.system.project import is_installed, is_project_file
from foldrunner.errors import TaskError
from foldrunner.shipping import syntax
from foldrunner.shipping.digest import Digester
from foldrunner.shipping.functions import nested_code
from foldrunner.shipping.load import closure_of

_MODULE = "module "
_MAIN_TESTS = ("__name__ == '__main__'", "'__main__' == __name__")
COMMENTED = (".sh", ".bash", ".yaml", ".yml", ".toml", ".r", ".R", ".jl")  # a new line that starts with # is no change


def module_label(name: str) -> str:
    return _MODULE + name


def is_project_module(name: str) -> bool:
    """Of one that this process has imported."""
    return is_project_file(getattr(sys.modules.get(name), "__file__", None))


def parse(path: str, content: bytes | None = None) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(Path(path).read_bytes() if content is None else content, path)


def _statements(label: str, tree: ast.Module) -> list[ast.stmt]:
    if not label.startswith(_MODULE):
        return tree.body
    statements = []
    for node in tree.body:
        if isinstance(node, ast.If) and _is_false_on_import(node.test):
            statements += node.orelse
        else:
            statements.append(node)
    return statements


def _is_false_on_import(test: ast.expr) -> bool:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return any(map(_is_false_on_import, test.values))
    return ast.unparse(test) in _MAIN_TESTS


def file_part(label: str, path: str) -> CodePart:
    """Digests a whole file as it is now."""
    try:
        return CodePart(_digests(label, path, Path(path).read_bytes())[0], path)
    except OSError:
        return CodePart(MISSING, path)


def file_code(label: str, path: str, content: bytes | None = None) -> Code:
    """Digests each plain function of a file under a label of its own, and the rest under the file's label."""
    try:
        _, pieces = _digests(label, path, Path(path).read_bytes() if content is None else content)
    except OSError:
        return {label: CodePart(MISSING, path)}
    return {function_label(name, label) if name else label: CodePart(digest, path) for name, digest in pieces.items()}


@functools.lru_cache(maxsize=4096)
def _digests(label: str, path: str, content: bytes) -> tuple[str, dict[str, str]]:
    """Returns the digest of the whole, and those of its pieces."""
    if path.endswith(".py"):
        try:
            tree = parse(path, content)
            statements = _statements(label, tree)
            whole = syntax.syntax_digest(statements)  # before the marks, as in folders of formats 1 and 2
            if b"run_folds" in content:
                syntax.mark_namesakes(tree)
            return whole, _pieces(statements)
        except (SyntaxError, ValueError, RecursionError):
            pass  # a command may be run by another version of Python
    digest = text_digest(path, content)
    return digest, {"": digest}


def attributes_in(path: str) -> set[str]:
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        return {node.attr for node in ast.walk(parse(path)) if isinstance(node, ast.Attribute)}
    return set()


def words_in_functions(path: str) -> set[str]:
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        return syntax.words_of(
            node for node in ast.walk(parse(path)) if isinstance(node, (ast.FunctionDef, ast.Lambda))
        )
    return set()


def _pieces(statements: list[ast.stmt]) -> dict[str, str]:
    """A function stands apart if nothing but running it can matter. A decorator may register it, for one."""
    bound = Counter(name for statement in statements for name in syntax.bound_names(statement))
    pieces, rest = {}, []
    for node in statements:
        is_plain = isinstance(node, ast.FunctionDef) and not node.decorator_list and not node.name.startswith("__")
        name = getattr(node, "name", "")
        if is_plain and bound[name] == 1 and "*" not in bound and not hasattr(builtins, name):  # it hides no other
            pieces[name] = syntax.syntax_digest([node])
        else:
            rest.append(node)
    return pieces | {"": syntax.syntax_digest(rest)}


def text_digest(path: str, content: bytes) -> str:
    if path.endswith(COMMENTED):
        of_texts = _lines_of_texts(path, content)
        lines = enumerate(content.splitlines())
        content = b"\n".join(line for number, line in lines if line.lstrip()[:1] not in b"#" or number in of_texts)
    return hashlib.sha256(content).hexdigest()[:16]


def _lines_of_texts(path: str, content: bytes) -> Container[int]:
    """Returns the numbers of the lines that may be within a value, where a # starts no comment."""
    every_line = range(sys.maxsize)
    if not path.endswith((".yaml", ".yml")):
        return every_line if re.search(rb"<<|\"\"\"|'''", content) else ()
    import yaml  # late, as few runs need it

    try:
        texts = [token for token in yaml.scan(content) if getattr(token, "style", None)]
    except yaml.YAMLError:
        return every_line
    lines = content.splitlines()
    inner = {number for text in texts for number in range(text.start_mark.line + 1, text.end_mark.line)}
    return {number for number in inner if lines[number].strip()}


def imported_project_files(reached: Code) -> dict[str, str]:
    """Returns the file of each project module that this process has imported, in the order of their completion.

    Under an installed program such as pytest, which imports many for its own reasons, only the `reached` ones count.
    Raises if a reached one has been edited since.
    """
    main = sys.modules["__main__"]
    main_file = getattr(main, "__file__", None)
    is_installed_program = is_installed(main_file) if main_file else "pytest" in sys.modules  # xdist's have no file
    found = {}
    for name, module in sys.modules.copy().items():
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if module is main or not (isinstance(file, str) and file.endswith(".py") and is_project_file(file)):
            continue
        is_reached = module_label(name) in reached
        if getattr(module.__spec__, "_initializing", False) or (is_installed_program and not is_reached):
            continue
        if is_reached and _is_edited_since_import(module, file):
            raise TaskError(
                f"{file} was edited after this process imported it, so trials would run a mixture of both versions. "
                f"Start the program again, or call importlib.reload({name})."
            )
        found[name] = os.path.abspath(file)
    return found


# By a module's file: its spec and its functions, which a reload replaces, and the digest of its text at that time.
_first_seen: dict[str, tuple[object, list[CodeType], str]] = {}


def _is_edited_since_import(module: ModuleType, file: str) -> bool:
    """Tells whether a module has functions that its file would not give, or had another text in an earlier call.

    A value that was edited before the first call cannot be told from one that the caller has set, and is sent as such.
    """
    running = list(_functions_in(vars(module).values(), file))
    digest = file_part(module_label(module.__name__), file).digest
    spec, running_then, digest_then = _first_seen.get(file, (None, None, digest))
    if spec is module.__spec__ and running == running_then:
        return digest != digest_then
    if type(module.__loader__) is SourceFileLoader and not _are_in_file(module, file):  # pytest's rewrites the code
        return True
    _first_seen[file] = (module.__spec__, running, digest)
    return False


def _are_in_file(module: ModuleType, file: str) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            top_level = compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return False
    defined = [value for name, value in vars(module).items() if name in top_level.co_names]  # a reload drops no name
    on_disk = list(nested_code(top_level))
    moved_or_edited = [code for code in _functions_in(defined, file) if code not in on_disk]
    if not moved_or_edited:
        return True
    digest = Digester().digest  # of the instructions, which comments and docstrings leave as they are
    return set(map(digest, moved_or_edited)) <= set(map(digest, on_disk))


def _functions_in(values: Iterable[Any], file: str, depth: int = 5) -> Iterator[CodeType]:
    """Yields the code of a file's functions and methods among the values, also from behind their decorators."""
    for value in list(values) if depth else ():
        kind = type(value)
        inner: Iterable[Any] = ()
        if kind in (staticmethod, classmethod):
            inner = [value.__func__]
        elif kind is property:
            inner = [value.fget, value.fset]
        elif issubclass(kind, type):
            inner = vars(value).values() if is_project_module(str(value.__module__)) else ()
        elif callable(wrapped := inspect.getattr_static(value, "__wrapped__", None)):
            inner = [wrapped]
        elif kind is FunctionType:
            inner = closure_of(value).values()
            if value.__code__.co_filename == file:
                yield value.__code__
        yield from _functions_in(inner, file, depth - 1)


class ModuleFinder:
    """Finds modules as a trial's process would, on the import path that it will have."""

    def __init__(self, import_path: Sequence[str]) -> None:
        self._import_path = list(import_path)
        self.find = functools.cache(self._find)

    def _find(self, name: str) -> ModuleSpec | None:
        parent, _, last = name.rpartition(".")
        if parent:
            package = self.find(parent)
            if package is None or not package.submodule_search_locations:
                return None
            # By its last part alone, as a namespace package would otherwise look for its imported parent.
            return PathFinder.find_spec(last, list(package.submodule_search_locations))
        for finder in sys.meta_path:
            search = self._import_path if finder is PathFinder else None
            if name and hasattr(finder, "find_spec") and (spec := finder.find_spec(name, search)):
                return spec
        return None

    def project_code(self, names: Iterable[str]) -> Code:
        """These modules and all that they import, as far as they are the user's own."""
        code: Code = {}
        queue, seen = list(names), {"__main__", ""}
        while queue:
            name = queue.pop()
            if name in seen:
                continue
            seen.add(name)
            top = self.find(name.partition(".")[0])
            if top is None or (top.origin and not is_project_file(top.origin)):
                continue
            queue.append(name.rpartition(".")[0])
            spec = self.find(name)
            if spec and spec.origin and spec.origin.endswith(".py") and is_project_file(spec.origin):
                label = module_label(name)
                code[label] = file_part(label, spec.origin)
                package = name if spec.submodule_search_locations else name.rpartition(".")[0]
                queue += imports_of(label, spec.origin, package)
        return code


def imports_of(label: str, path: str, package: str | None = None) -> set[str]:
    try:
        return syntax.modules_imported(_statements(label, parse(path)), package)
    except (OSError, SyntaxError, ValueError):
        return set()
