"""Ties a process to its call: it runs the call's code, and what it uses is recorded."""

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
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import DEBUGGER_VARIABLE, AttemptSpec
from foldrunner.core.system.project import is_project_file, stamp
from foldrunner.core.trial.imports import find_by_name
from foldrunner.errors import TaskError
from foldrunner.shipping import load, observing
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


_LARGEST_RESCUE = 16 * 2**20
_for_life = contextlib.ExitStack()


def _snapshot_of(folder: AttemptFolder) -> Snapshot | None:
    """Returns the snapshot of the attempt's call. joblib's calls have none."""
    spec = folder.spec_if_sound()
    if spec is None or spec.snapshot is None:
        return None
    try:
        return Snapshot(RunFolder(folder.run_path).payload_file(spec.snapshot))
    except OSError:
        if spec.task.kind == "command":  # its process may be another user's, as in a container
            return None
        raise


@functools.cache
def join_call(attempt: Path) -> CodeOfTheCall | None:
    """`None` without a snapshot, and in a debugger, whose user wants the code as it is now."""
    folder = AttemptFolder(attempt)
    snapshot = _snapshot_of(folder)
    if snapshot is None or DEBUGGER_VARIABLE in os.environ:
        return None
    code = CodeOfTheCall(snapshot, observing.start_recording(folder))
    code.serve_modules()
    return code


def join_call_as_a_script(folder: AttemptFolder) -> None:
    """For a process that foldrunner did not start itself."""
    code = join_call(folder.path)
    if code is None:
        return
    start_script_anew_if_edited(code)
    configs = [name for name in code.snapshot.names() if not name.endswith(".py")]
    if folder.spec().task.kind == "command" and any(map(code.is_edited, configs)):
        _for_life.enter_context(opening_through(code.opener))  # all of a command is its top level


def load_task(folder: AttemptFolder, spec: AttemptSpec, around: contextlib.AbstractContextManager[None]) -> Any:
    task = spec.task
    with loading_as_called(folder) as snapshot, around:
        loaded = load.load_task(
            RunFolder(folder.run_path).payload_file(task.payload) if task.payload else folder.trial.input_file,
            snapshot.variables if snapshot else {},
        )
        return find_by_name(task.name) if task.kind == "name" else loaded


def run_prepare(prepare: Callable[[Any], Any], data: Any, path: Path) -> None:
    from foldrunner.shipping import preparing  # late, as it loads cloudpickle

    preparing.run_prepare(prepare, data, path)


@contextlib.contextmanager
def loading_as_called(folder: AttemptFolder) -> Iterator[Snapshot | None]:
    """For the time in which the top level of the script and of the task's modules runs again."""
    code, recorder = join_call(folder.path), observing.current_recorder()
    if code is None or recorder is None:
        yield _snapshot_of(folder)
        return
    rescue = _Rescue(folder)
    recorder.is_loading, recorder.on_destroying = True, rescue.before_destroying
    recorder.while_loading = DeletionGuard().hear
    observing.watch_arguments(recorder)
    try:
        with opening_through(lambda file, mode: code.opener(file, mode) or rescue.log_opener(file, mode)):
            yield code.snapshot
    finally:
        recorder.safely(recorder.note_functions)
        recorder.is_loading = False
    with contextlib.suppress(OSError):
        rescue.announce_losses()


class DeletionGuard:
    """Stops a top level from deleting files that it has not made. Each trial would delete those of the others."""

    def __init__(self) -> None:
        self._made: set[str] = set()

    def hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Takes an audit event, and raises to prevent it."""
        if event not in ("open", "os.mkdir", "os.remove", "shutil.rmtree"):
            return
        is_reading = event == "open" and not arguments[2] & os.O_CREAT
        is_within_rmtree = event == "os.remove" and arguments[1] not in (None, -1)
        if is_reading or is_within_rmtree or not isinstance(arguments[0], (str, bytes, os.PathLike)):
            return
        path = Path(os.path.abspath(os.fsdecode(arguments[0])))
        if event in ("open", "os.mkdir"):
            if not os.path.lexists(path):
                self._made.add(str(path))
        elif self._made.isdisjoint(map(str, (path, *path.parents))) and (line := _line_of_the_user()):
            raise TaskError(
                f"{line}: the top level deletes {path}. Each trial runs the top level again, and would delete what "
                'the others have written. Move that line under: if __name__ == "__main__":'
            )


def _line_of_the_user() -> str | None:
    """Returns the line that has called the standard library, unless it is an installed library's."""
    frame: FrameType | None = sys._getframe()
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if is_project_file(frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}, line {frame.f_lineno}"
        if package != "foldrunner" and package not in sys.stdlib_module_names:
            return None
        frame = frame.f_back
    return None


class _Rescue:
    """A top level that starts a file afresh did so for the caller. Run again, it would wipe what was written since."""

    def __init__(self, folder: AttemptFolder) -> None:
        self._folder = folder
        self._before: dict[str, bytes | None] = {}  # `None` for what is too large to keep, and for folders
        self._logs: set[str] = set()

    def log_opener(self, file: Any, mode: str) -> Opener | None:
        frame, is_log = sys._getframe(), False
        while frame.f_back and not is_log and frame.f_code.co_name != "<module>":
            frame = frame.f_back
            is_log = frame.f_globals.get("__name__") == "logging"
        if not (is_log and "w" in mode and os.path.isfile(file)):
            return None
        if Path(file).is_relative_to(self._folder.run_path):
            return None
        self._logs.add(os.path.abspath(file))
        print(f"foldrunner: {file} is the caller's log, so this trial's lines for it follow here.", file=sys.stderr)
        return lambda path, flags: os.open(self._folder.log, os.O_WRONLY | os.O_APPEND)

    def before_destroying(self, path: str) -> None:
        if path in self._before or path in self._logs:
            return
        with contextlib.suppress(OSError, ValueError):
            if os.path.isdir(path):
                if any(names for _, _, names in os.walk(path)):
                    self._before[path] = None
            elif size := os.path.getsize(path):
                self._before[path] = _content(path) if size <= _LARGEST_RESCUE else None

    def announce_losses(self) -> None:
        lost = []
        for path, before in self._before.items():
            if before is None:
                lost.append(path)
            elif not os.path.isfile(path) or _content(path) != before:
                self._folder.keep_overwritten(os.path.basename(path), before)
                lost.append(f"{path} (copied to overwritten/ in the attempt's folder)")
        if lost:
            self._folder.leave_notice(
                f"Warning: each trial runs the top level of your code again, and that wipes {', '.join(lost)}. "
                'Move those lines under: if __name__ == "__main__":'
            )


def _content(path: str) -> bytes:
    with observing.unobserved(), open(os.open(path, os.O_RDONLY), "rb") as file:
        return file.read()
