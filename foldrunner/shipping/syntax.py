"""Questions about Python source and bytecode that ignore comments, docstrings and layout.

They are ignored so that reformatting or documenting a script does not count as a change of its code.
"""

from __future__ import annotations

import ast
import dis
import hashlib
import itertools
import types
from collections.abc import Iterable, Iterator

from foldrunner.shipping.functions import nested_code

Definition = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_OWN_SCOPE = (*Definition, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def short_hash(*pieces: str) -> str:
    return hashlib.sha256("\0".join(pieces).encode(errors="backslashreplace")).hexdigest()[:16]


def is_run_folds_call(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or hasattr(node, "is_a_namesake"):
        return False
    return "run_folds" in (getattr(node.func, key, None) for key in ("id", "attr"))


def mark_namesakes(tree: ast.Module) -> None:
    """Marks the calls of a function of the user's that is also called `run_folds`, whose arguments are plain code."""
    ours, others = set[str](), set[str]()
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                package = (getattr(node, "module", None) or alias.name).partition(".")[0]
                (ours if package == "foldrunner" else others).update(imported_names(alias))
        elif isinstance(node, (*Definition, ast.Assign)):
            others |= bound_names(node)
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and is_run_folds_call(node):
            name = root_name(node)
            if name not in ours and (name in others or isinstance(node.func, ast.Attribute)):
                vars(node)["is_a_namesake"] = True


def is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _outline(node: object) -> Iterator[str]:
    """Unlike `ast.dump`, the same on every Python version."""
    if isinstance(node, list):
        for item in node:
            if not is_docstring(item):
                yield from _outline(item)
    elif not isinstance(node, ast.AST):
        yield ascii(node)
    elif is_run_folds_call(node):
        yield "run_folds"  # its arguments are compared by value instead
    else:
        yield type(node).__name__
        for name, value in ast.iter_fields(node):
            if value is not None and value != [] and name != "kind":
                yield name
                yield from _outline(value)
        yield "end"


def syntax_digest(statements: Iterable[ast.AST]) -> str:
    return short_hash(*_outline(list(statements)))


def words_of(nodes: Iterable[ast.AST]) -> set[str]:
    """Returns the names and attributes that these nodes mention."""
    return {getattr(inner, "id", None) or getattr(inner, "attr", "") for node in nodes for inner in ast.walk(node)} - {
        ""
    }


def in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """The node and those below it that run in the same scope."""
    yield node
    if not isinstance(node, _OWN_SCOPE):
        for child in ast.iter_child_nodes(node):
            yield from in_scope(child)


def imported_names(statement: ast.AST) -> set[str]:
    return {node.asname or node.name.partition(".")[0] for node in in_scope(statement) if isinstance(node, ast.alias)}


def bound_names(statement: ast.AST) -> set[str]:
    names = imported_names(statement)
    for node in in_scope(statement):
        if isinstance(node, Definition):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def declared_global(tree: ast.AST) -> set[str]:
    return {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}


def root_name(node: ast.AST) -> str | None:
    """`a`, of `a.b[0].c()`."""
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def effects(statement: ast.AST) -> Iterator[ast.expr]:
    """Calls whose value is dropped, and attributes or items that are assigned."""
    for node in in_scope(statement):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            yield node.value
        elif isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store):
            yield node


def globals_read(code: types.CodeType) -> set[str]:
    return {
        instruction.argval
        for inner in nested_code(code)
        for instruction in dis.get_instructions(inner)
        if instruction.opname in _GLOBAL_LOADS
    }


def globals_read_when_called(module: types.CodeType) -> set[str]:
    """Returns the globals that a module's functions and classes read, as opposed to its top level."""
    return {name for inner in module.co_consts if isinstance(inner, types.CodeType) for name in globals_read(inner)}


def attributes_read(code: types.CodeType, name: str) -> set[str]:
    """Of the global `name`. The empty text stands for any other use of it."""
    attributes = set()
    for inner in nested_code(code):
        for load, after in itertools.pairwise(dis.get_instructions(inner)):
            if load.opname in _GLOBAL_LOADS and load.argval == name:
                attributes.add(after.argval if after.opname in ("LOAD_ATTR", "LOAD_METHOD") else "")
    return attributes


def attributes_of_parameter(code: types.CodeType, name: str) -> set[str] | None:
    """Returns the attributes of a parameter that are read, or `None` if it may have any other use."""
    attributes = set()
    for inner in nested_code(code):
        if {"locals", "vars", "eval", "exec", "f_locals"} & set(inner.co_names):
            return None
        for use, after in itertools.pairwise(dis.get_instructions(inner)):
            if use.opcode in (*dis.haslocal, *dis.hasfree) and use.opname not in ("MAKE_CELL", "LOAD_CLOSURE"):
                *others, last = use.argval if type(use.argval) is tuple else [use.argval]  # two steps in one
                if name in others or (last == name and after.opname not in ("LOAD_ATTR", "LOAD_METHOD")):
                    return None
                if last == name:
                    attributes.add(after.argval)
    return attributes


def modules_imported_by_code(code: types.CodeType) -> set[str]:
    modules = set()
    for inner in nested_code(code):
        module = ""
        for instruction in dis.get_instructions(inner):
            if instruction.opname == "IMPORT_NAME":
                module = instruction.argval
                modules.add(module)
            elif instruction.opname == "IMPORT_FROM":
                modules.add(f"{module}.{instruction.argval}")
    return modules


def modules_imported(statements: Iterable[ast.AST], package: str | None) -> set[str]:
    """Also those inside functions. `from a import b` gives `a` and `a.b`, since `b` may be a module."""
    modules: set[str] = set()
    for statement in statements:
        for node in ast.walk(statement):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                parents = [(package or "").rsplit(".", node.level - 1)[0]] if node.level else []
                base = ".".join(filter(None, [*parents, node.module]))
                modules.update([base, *(f"{base}.{alias.name}" for alias in node.names)])
    return modules
