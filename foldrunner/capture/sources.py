"""The user's source files that a task depends on, found without importing any of them.

Their digests tell a resume whether the code has changed. An import would run them, and load torch into the parent.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import sys
import warnings
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from foldrunner.capture import syntax
from foldrunner.store.records import Code, CodePart
from foldrunner.system.project import is_project_file, stamp
from foldrunner.worker.payload import is_guard

_MODULE = "module "


def module_label(name: str) -> str:
    return _MODULE + name


def parse(path: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(Path(path).read_bytes(), path)


def _statements(label: str, path: str) -> list[ast.stmt]:
    """An imported module's `__main__` block never runs."""
    body = parse(path).body
    if not label.startswith(_MODULE):
        return body
    statements = []
    for node in body:
        if isinstance(node, ast.If) and is_guard(node):
            statements += node.orelse
        else:
            statements.append(node)
    return statements


_digests: dict[tuple[str, str, tuple[int, ...] | None], str] = {}


def file_part(label: str, path: str, as_of: Sequence[int] | None = None) -> CodePart:
    """The file as it is now, or as it was when it had the stamp `as_of`, if this process saw it then."""
    now = stamp(path)
    wanted = tuple(as_of) if as_of else now
    key = (label, path, wanted)
    if key not in _digests:
        _digests[key] = _file_digest(label, path) if wanted == now else syntax.short_hash("replaced", str(as_of))
    return CodePart(_digests[key], path)


def _file_digest(label: str, path: str) -> str:
    try:
        content = Path(path).read_bytes()
    except OSError:
        return "missing"
    if path.endswith(".py"):
        try:
            return syntax.syntax_digest(_statements(label, path))
        except (SyntaxError, ValueError, RecursionError):
            pass  # a command may be run by another version of Python
    elif path.endswith((".sh", ".bash", ".yaml", ".yml", ".toml", ".r", ".R", ".jl")):
        # In these languages # starts a comment, and a new comment is no change of code.
        content = b"\n".join(
            line for line in content.splitlines() if line.strip() and not line.lstrip().startswith(b"#")
        )
    return hashlib.sha256(content).hexdigest()[:16]


def refreshed(code: Code) -> Code:
    return {label: file_part(label, part.path) if part.path else part for label, part in code.items()}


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
        return syntax.modules_imported(_statements(label, path), package)
    except (OSError, SyntaxError, ValueError):
        return set()
