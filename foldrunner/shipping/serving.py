"""Gives a process the project's code and config files as they were at the call, under their own paths.

While a file is as it was, Python reads it as ever. Only one that has been edited since comes from the snapshot.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib.util
import io
import linecache
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType
from typing import Any

from foldrunner.core.system.project import stamp
from foldrunner.shipping.observing import Recorder
from foldrunner.shipping.snapshot_file import Snapshot

Opener = Callable[[Any, int], int]


class CodeOfTheCall:
    def __init__(self, snapshot: Snapshot, recorder: Recorder) -> None:
        self.snapshot = snapshot
        self._recorder = recorder

    def is_edited(self, path: str) -> bool:
        then = self.snapshot.stamp(path)
        return then is not None and then != stamp(path) and not self._recorder.has_written(path)

    def if_edited(self, file: Any) -> bytes | None:
        """The file's content at the call, if it has another now."""
        try:
            path = os.path.abspath(os.fsdecode(file))
            if not self.is_edited(path):
                return None
            content = self.snapshot.content(path)
        except (OSError, TypeError, ValueError):
            return None
        self._recorder.safely(self._recorder.note, "served", path)
        if content is not None and path.endswith(".py"):
            with contextlib.suppress(SyntaxError, ValueError):  # for tracebacks, and for inspect.getsource
                lines = importlib.util.decode_source(content).splitlines(keepends=True)
                linecache.cache[os.fsdecode(file)] = (len(content), None, lines, os.fsdecode(file))
        return content

    def serve_modules(self) -> None:
        plain_get_code, plain_open_code = SourceFileLoader.get_code, io.open_code

        @functools.wraps(plain_get_code)
        def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
            source = self.if_edited(loader.path)
            if source is None:
                return plain_get_code(loader, fullname)
            return loader.source_to_code(source, loader.path)  # and no .pyc, which would pass for the new text's

        @functools.wraps(plain_open_code)
        def open_code(path: str) -> Any:
            source = self.if_edited(path)
            return plain_open_code(path) if source is None else io.BytesIO(source)

        SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
        io.open_code = open_code  # which runpy.run_path reads through
        sys.meta_path.append(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """Python asks this last, so it finds only modules that have been deleted or renamed."""
        for folder in sys.path if path is None else path:
            base = os.path.join(os.path.abspath(str(folder)), name.rpartition(".")[2])
            for file in (os.path.join(base, "__init__.py"), f"{base}.py"):
                if self.snapshot.stamp(file) and not os.path.exists(file):
                    return importlib.util.spec_from_file_location(name, file)
        return None

    def opener(self, file: Any, mode: str) -> Opener | None:
        content = None if set(mode) & set("wax+") else self.if_edited(file)
        if content is None:
            return None

        def open_copy(path: Any, flags: int) -> int:
            import tempfile  # late, as it imports `random`

            with tempfile.TemporaryFile() as copy:
                copy.write(content)
                copy.seek(0)
                return os.dup(copy.fileno())

        return open_copy


@contextlib.contextmanager
def opening_through(choose: Callable[[Any, str], Opener | None]) -> Iterator[None]:
    """Within the block, `choose` may say where a file really leads. It keeps its name, mode and type."""
    plain_open, is_active = builtins.open, True

    class Open:
        """No function, as that would become a method in a class that has `opener = open`."""

        def __call__(self, *arguments: Any, **keywords: Any) -> Any:
            given = dict(zip(("file", "mode"), arguments, strict=False)) | keywords
            mode, has_opener = given.get("mode", "r"), len(arguments) > 7 or "opener" in keywords
            if is_active and isinstance(mode, str) and not has_opener:
                opener = choose(given.get("file"), mode)
                if opener:
                    keywords["opener"] = opener
            return plain_open(*arguments, **keywords)

        def __reduce__(self) -> tuple[Any, ...]:
            return getattr, (_Builtins(), "open")

    patched: Any = functools.update_wrapper(Open(), plain_open)
    builtins.open = io.open = patched
    try:
        yield
    finally:
        is_active = False
        for module in (builtins, io):
            if module.open is patched:
                module.open = plain_open  # type: ignore[attr-defined]


class _Builtins:
    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, ("builtins",)


def start_script_anew_if_edited(code: CodeOfTheCall) -> None:
    """Python reads its main script by itself, so one that has been edited needs another command line."""
    script, options = sys.argv[0], sys.orig_argv[1 : -len(sys.argv)]
    if script not in ("-c", "-m") and sys.orig_argv[-len(sys.argv) :] == sys.argv and code.if_edited(script):
        start = f"__import__({__name__!r}, fromlist=['_']).run_stored_script()"
        os.execv(sys.executable, [sys.executable, *options, "-c", start, *sys.argv])


def run_stored_script() -> None:
    del sys.argv[0]
    path, names = os.path.abspath(sys.argv[0]), vars(sys.modules["__main__"])
    if sys.path[0] == "":
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    names["__file__"] = path
    with io.open_code(path) as file:
        source = file.read()
    exec(compile(source, path, "exec", dont_inherit=True), names)
