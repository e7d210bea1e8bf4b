"""Notes in the attempt's journal which code, files, variables and arguments a process really uses.

The next call compares those, so nothing has to be guessed from source text. Each thing is noted once.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import glob
import inspect
import os
import re
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.folder import content_name
from foldrunner.core.system import variable_name
from foldrunner.core.system.project import installed_folders, is_installed, is_project_file, stamp
from foldrunner.core.trial.imports import on_project_module
from foldrunner.core.trial.variables import is_being_compiled
from foldrunner.shipping.functions import has_run, may_run_unseen, nested_code, watch, words_in
from foldrunner.shipping.native_files import SAVED
from foldrunner.shipping.overwriting import OverwriteGuard

# These read variables and arguments only because the project's code or config tells them to.
_ON_BEHALF = {"omegaconf", "dotenv", "pydantic", "pydantic_settings", "decouple", "environs"}
_ON_BEHALF |= {"argparse", "optparse", "click", "fire", "docopt", "absl", "jsonargparse", "tyro"}
_GO_BETWEENS = {"os", "glob", "pathlib", "pathlib._local", "collections.abc", "_collections_abc", "posixpath", __name__}
_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/run/", "/usr/lib", "/usr/share/", "/var/cache/")
_STARTUP = os.path.join("core", "trial", "startup")  # on PYTHONPATH, it leads a Python to these hooks
_ISOLATING = re.compile(r"python\S* -[IES]\b")
_WRITING = os.O_WRONLY | os.O_RDWR
_SECONDS_BETWEEN_NOTES = 1.0  # of the functions that have run
_BOOKKEEPING = ("foldrunner.json", "foldrunner.lock", "foldrunner.host", "writer.json", "control.json")  # of any run
_FILE_NAME = re.compile(r"[^\0\n*?{}]{1,1000}\.(?!py$)\w{1,12}")
_TESTS_FOR_A_FILE = {"exists", "isfile", "is_file", "FileNotFoundError"}
_MOST_NAMES = 1000  # in one list or mapping of the script
_SHARED_BY_PROGRAMS = (".cache", ".config", ".local", "share")
_HARMLESS = ("__pycache__", "Thumbs.db", "desktop.ini")


class UsageRecorder:
    def __init__(self, attempt: AttemptFolder) -> None:
        self.is_loading = False  # the script's top level and the task's modules are running
        self.guard = OverwriteGuard(attempt, functools.partial(self.safely, self.note))
        self.settings: list[Any] = []  # texts, and containers of them, that the task is given
        self._listings: dict[str, tuple[int, bool]] = {}  # by name: its digest, and whether the user's code made it
        self._modules = ["__main__"]
        self._sent_code: list[CodeType] = []
        self._journal = attempt.journal()
        self._run, self._work = f"{attempt.run_path}{os.sep}", f"{attempt.trial.work}{os.sep}"
        self._noted: set[tuple[str, str]] = set()
        self._waiting: list[tuple[str, str, CodeType]] = []  # functions that have not run, with file and definition
        self._done: list[CodeType] = []  # kept alive, as they are known by their ids
        self._process: str | None = None
        self._last_noted = 0.0
        self._is_broken = False
        self.handlers: dict[str, Callable[..., None]] = {
            "open": self._opened,
            "exec": self._executed,
            "function.__new__": self._unpickled,
            "os.rename": self._renamed,
            "sqlite3.connect": self._named,
            "os.listdir": self._listed,
            "os.scandir": self._listed,
            "os.walk": lambda folder, *_: self._matched(folder, "**"),
            "glob.glob/2": lambda pattern, _, folder, __: self._matched(folder or "", pattern),
            "pathlib.Path.glob": self._matched,
            "pathlib.Path.rglob": lambda folder, pattern: self._matched(folder, f"**/{pattern}"),
            "os.system": lambda line: self._started(None, [line]),
            "os.exec": self._started,
            "os.posix_spawn": self._started,
            "subprocess.Popen": self._started,
        }
        for event in ("os.mkdir", "os.remove", "shutil.rmtree", "tempfile.mkdtemp", SAVED):  # for the guard alone
            self.handlers[event] = lambda *_: None

    def safely(self, step: Callable[..., object], *arguments: Any) -> None:
        """A failure here must not reach the task. The parent then takes all the code for used."""
        if self._is_broken:
            return
        try:
            step(*arguments)
        except RecursionError:
            pass  # the task's own stack is nearly full
        except Exception as error:
            self._is_broken = True
            print(f"foldrunner: what this process uses is no longer recorded: {error!r}", file=sys.stderr)

    def note(self, kind: str, name: str, *details: Any) -> None:
        if (kind, name) not in self._noted:
            self._noted.add((kind, name))
            self._journal.add(kind, name, *details)

    def has_written(self, path: str) -> bool:
        return ("wrote", path) in self._noted

    def catch_up(self) -> None:
        """Loader workers start anew in each epoch, and would else note the same files again and again."""
        self._noted.update((entry[0], entry[1]) for entry in self._journal.new_entries())

    # Files

    def _opened(self, file: Any, mode: Any, flags: int) -> None:
        if not isinstance(file, (str, bytes, os.PathLike)):
            return
        given = os.fsdecode(file)
        path = _absolute(given)
        if flags & os.O_RDWR and not flags & (os.O_CREAT | os.O_TRUNC | os.O_APPEND):  # as np.memmap does to read
            self._read(path, is_relative=not os.path.isabs(given))
            if ("read", path) in self._noted:
                self.note("may write", path)
        elif flags & _WRITING:
            self._wrote(path, appends=bool(flags & os.O_APPEND))
        elif ("read", path) not in self._noted and not (path.endswith(".py") and _is_for_a_traceback()):
            self._read(path, is_relative=not os.path.isabs(given))

    def _read(self, path: str, is_relative: bool) -> None:
        if path.startswith(self._work):
            if os.path.isfile(path):
                self.note("own file", "")
        elif self._may_be_input(path):
            with contextlib.suppress(OSError, ValueError):
                status = os.stat(path)
                if stat.S_ISREG(status.st_mode):
                    self.note("read", path, status.st_mtime_ns, status.st_size, is_relative)

    def _may_be_input(self, path: str) -> bool:
        if path.startswith((self._run, *_OF_THE_SYSTEM)) and not path.startswith(("/dev/shm/", "/run/media/")):
            return False
        return "__pycache__" not in path and not path.endswith(_BOOKKEEPING) and not is_installed(path)

    def _wrote(self, path: str, appends: bool = False) -> None:
        if path.startswith(self._work):
            # It may be a checkpoint, which outlives a kill, and depends on what has run so far.
            if time.monotonic() - self._last_noted > _SECONDS_BETWEEN_NOTES:
                self.note_functions()
        elif self._may_be_input(path):
            self.note("wrote", path, appends)

    def _renamed(self, source: Any, target: Any, *_: Any) -> None:
        self._wrote(_absolute(os.fsdecode(target)))

    def _named(self, file: Any) -> None:
        """Notes a file that native code may read, as h5py and SQLite do, unseen."""
        path = _absolute(os.fsdecode(file))
        if os.path.isfile(path) and self._may_be_input(path):
            self.note("named", path, *(stamp(path) or (0, 0)), not os.path.isabs(file))

    def _note_named_files(self) -> None:
        """Notes the files whose names are in the code that ran, or in the settings that it names."""
        ran = [*self._done, *self._sent_code]
        words = {word for code in ran for word in words_in(code)}
        modules = [sys.modules[name] for name in self._modules if name in sys.modules]
        texts = set(_texts_in([*self.settings, *modules, *(code.co_consts for code in ran)], words))
        self._note_hidden_folders(texts)
        written = {os.path.basename(path) for kind, path in list(self._noted) if kind == "wrote"}
        for text in filter(_FILE_NAME.fullmatch, texts):
            if os.path.basename(text) in written or os.path.exists(self._work + os.path.basename(text)):
                continue  # it names an output, in another folder
            if os.path.exists(text):
                self._named(text)
            elif words & _TESTS_FOR_A_FILE and "://" not in text and self._may_be_input(_absolute(text)):
                name = listing_name(os.path.dirname(text), glob.escape(os.path.basename(text)))
                self._listings[name] = (listing_digest(name, self._run), True)

    def _note_hidden_folders(self, texts: set[str]) -> None:
        """Notes those of the `hidden_folder`s in use that the user has named, in a text, a variable or an argument."""
        noted = list(self._noted)
        paths = [name for kind, name in noted if kind in ("read", "listing")]
        folders = set(filter(None, map(hidden_folder, [*paths, *self._listings])))
        variables = [os.environ.get(name, "") for kind, name in noted if kind == "variable"]
        given = [*texts, *variables, *sys.argv.copy()[1:]]
        named = {name for text in given for name in re.split(r"[\\/=]", text)} if folders else set()
        for folder in folders:
            if named.issuperset(os.path.relpath(folder, os.path.expanduser("~")).split(os.sep)):
                self.note("hidden folder", folder)

    def _listed(self, folder: Any) -> None:
        frame = sys._getframe(3)  # past `safely` and the hook
        is_a_step = frame.f_globals.get("__name__") in _GO_BETWEENS and frame.f_code.co_name != "iterdir"
        if not is_a_step:  # of a glob or a walk, which has an event of its own
            self._matched("" if folder is None else folder, "*")

    def _matched(self, folder: Any, pattern: Any) -> None:
        reader = _reader()
        if isinstance(folder, int) or reader is None:
            return
        package = str(reader.f_globals.get("__name__")).partition(".")[0]
        if package in sys.stdlib_module_names or package == "foldrunner":  # as when it imports, or copies a folder
            return
        name = listing_name(os.fsdecode(folder), os.fsdecode(pattern))
        if name in self._listings or ("listing", name) in self._noted:
            return
        base, _, rest = name.partition("\0")
        holds_all_else = rest == "*" and base[:-1] in (os.getcwd(), *sys.path)
        if self._may_be_input(base) and not holds_all_else:
            self._listings[name] = (listing_digest(name, self._run), _is_users(reader))

    def _note_steady_listings(self) -> None:
        """A folder that has changed under the attempt is taken for one of its outputs."""
        for name, (digest, is_users) in list(self._listings.items()):
            if listing_digest(name, self._run) == digest:
                self.note("listing", name, digest, is_users)

    def _started(self, program: Any, arguments: Any, cwd: Any = None, env: Any = None) -> None:
        """Another Python keeps the journal itself. A shell or R cannot, so the parent looks at what it was given."""
        given = arguments if isinstance(arguments, (list, tuple)) else [arguments]
        line = " ".join(map(str, given))
        variables = next((one for one in (env, cwd) if isinstance(one, Mapping)), os.environ)  # exec has no cwd
        is_cut_off = _STARTUP not in str(variables.get("PYTHONPATH")) or _ISOLATING.search(line)
        if "python" in line and is_cut_off:
            self.note("other python", "")
        folder = os.fsdecode(cwd) if isinstance(cwd, (str, bytes, os.PathLike)) else ""
        for argument in given:
            if isinstance(argument, (str, bytes, os.PathLike)):
                text = os.fsdecode(argument)
                for word in {text, *text.translate(str.maketrans("=;&|\"'", "      ")).split()}:
                    path = _absolute(os.path.join(folder, word))
                    if self._may_be_input(path) and is_project_file(path):
                        self.note("passed", path, *(stamp(path) or ()))

    # Code

    def _executed(self, code: Any) -> None:
        if not isinstance(code, CodeType) or code.co_filename.startswith("<"):
            return
        path = _absolute(code.co_filename)
        if not self._may_be_input(path):
            return
        self._begin()
        self.note("code", path, *(stamp(path) or ()))
        if not self.is_loading:  # a module that is imported late reads the values that were sent
            bodies = [inner for inner in nested_code(code) if not inner.co_flags & inspect.CO_NEWLOCALS]
            self.note("ran", f"{path}:<module>:0", [word for body in bodies for word in words_in(body)])
        for definition in code.co_consts:
            for inner in nested_code(definition) if isinstance(definition, CodeType) else ():
                if inner.co_flags & inspect.CO_NEWLOCALS:  # a class's body runs whether or not the class is used
                    self._waiting.append((path, definition.co_name, inner))
                    try:
                        watch(inner)
                    except Exception:
                        self.note("unseen", "")

    def _unpickled(self, code: CodeType) -> None:
        """Takes a function that is sent by value, as a notebook's is."""
        if self.is_loading and not is_installed(code.co_filename):
            self._sent_code += nested_code(code)

    def note_module(self, name: str, path: str) -> None:
        self._modules.append(name)
        self.note("module", name, path)

    def _begin(self) -> None:
        """A process that begins and never ends may have run any function."""
        if self._process is None:
            self._process = os.urandom(6).hex()
            self._journal.add("began", self._process)

    def note_functions(self) -> None:
        self._last_noted = time.monotonic()
        if ("unseen", "") in self._noted:
            return
        waiting, self._waiting = self._waiting, []
        for path, definition, code in waiting:
            if has_run(code):
                self._done.append(code)
                kind = "ran while loading" if self.is_loading else "ran"
                self.note(kind, f"{path}:{definition}:{code.co_firstlineno}", words_in(code))
            else:
                self._waiting.append((path, definition, code))

    def end(self) -> None:
        if self._process:
            self.note_functions()
            if may_run_unseen():
                self.note("unseen", "")
            self._journal.add("ended", self._process)
        with unobserved():
            self._note_named_files()
            self._note_steady_listings()

    def note_libraries(self) -> None:
        found: dict[str, list[str]] = {}
        for name in list(sys.modules):  # not their values, whose pages a fork would have to copy
            if "." not in name and name not in sys.stdlib_module_names:
                # Not by getattr, which a lazy module takes as its cue to load.
                with contextlib.suppress(AttributeError, KeyError, TypeError):
                    file = object.__getattribute__(sys.modules[name], "__dict__")["__file__"]
                    found.setdefault(file.rpartition(os.sep + name)[0], []).append(name)
        self.note("python", sys.version.split()[0], found)

    def after_fork(self) -> None:
        self._listings = {}
        if self._process:
            self._process = None
            self._begin()
            if util := sys.modules.get("multiprocessing.util"):  # its children end without exit hooks
                util.register_after_fork(self, lambda _: util.Finalize(None, self.safely, [self.end], exitpriority=-99))

    # Variables and arguments

    def asked_for(self, kind: str, name: str, reader: FrameType | None) -> None:
        if reader and (kind, name) not in self._noted:
            package = str(reader.f_globals.get("__name__")).partition(".")[0]
            if _is_users(reader) or package in _ON_BEHALF:
                self.note(kind, name)


def _is_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return frame.f_globals.get("__name__") == "__main__" or not (file.startswith("<") or is_installed(file))


def hidden_folder(path: str) -> str | None:
    """Returns `~/.NAME` or `~/.cache/NAME` for a path in there. Libraries keep fonts, kernels and logins in those."""
    if f"{os.sep}." not in path:  # spares most files the look-up of the home folder
        return None
    home = os.path.join(os.path.expanduser("~"), "")
    if not path.startswith(f"{home}."):
        return None
    names = path.removeprefix(home).split(os.sep)
    depth = next((at for at, name in enumerate(names) if name not in _SHARED_BY_PROGRAMS), len(names))
    return os.path.join(home, *names[: depth + 1])


def listing_name(folder: str, pattern: str) -> str:
    """Returns the folder in which all matches lie and the rest of the pattern, with a NUL between them."""
    rest = ""
    while not rest or glob.has_magic(pattern):
        pattern, last = os.path.split(pattern)
        rest = os.path.join(last, rest) if rest else last or "*"
    return f"{os.path.join(_absolute(os.path.join(folder, pattern)), '')}\0{rest}"


def listing_digest(name: str, run: str) -> int:
    """Digests the names that match, without hidden files and the run's own."""
    folder, _, pattern = name.partition("\0")
    found = glob.glob(pattern, root_dir=folder, recursive=True)
    counted = [one for one in found if not f"{folder}{one}{os.sep}".startswith(run)]
    counted = [one for one in counted if not any(word in one for word in _HARMLESS)]
    return int(content_name(os.fsencode("\0".join(sorted(counted))))[:12], 16)


def _texts_in(values: Iterable[Any], words: set[str], depth: int = 4) -> Iterator[str]:
    """Yields the texts and paths among the values, and in those of their parts that the words can lead to."""
    for value in values:
        kind = type(value)
        if kind is str or issubclass(kind, os.PathLike):
            yield str(value)
        elif depth and kind in (list, tuple):
            yield from _texts_in(value[:_MOST_NAMES], words, depth - 1)
        elif depth and (depth == 4 or not issubclass(kind, type(sys))):
            with contextlib.suppress(AttributeError):
                parts = value if kind is dict else object.__getattribute__(value, "__dict__")
                yield from _texts_in([parts[word] for word in parts.keys() & words], words, depth - 1)


def _absolute(path: str) -> str:
    try:
        return os.path.abspath(path)
    except OSError:  # the working directory is gone
        return path


def _reader() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    return frame


def _is_for_a_traceback() -> bool:
    reader = _reader()
    return reader is not None and reader.f_globals.get("__name__") == "tokenize"


def _watch_variables(recorder: UsageRecorder) -> None:
    copying: list[object] = [None]  # the instruction that last went through all variables, as dict(os.environ) does

    def instruction(frame: FrameType | None) -> object:
        return frame and (id(frame.f_code), frame.f_lasti)

    def note(key: str) -> None:
        reader = _reader()
        if isinstance(key, str) and instruction(reader) != copying[0]:
            recorder.asked_for("variable", variable_name(key), reader)

    class _Environ(type(os.environ)):  # type: ignore[misc]
        def __getitem__(self, key: str) -> Any:
            if not is_being_compiled():
                recorder.safely(note, key)
            return super().__getitem__(key)

        def __iter__(self) -> Iterator[str]:
            if not is_being_compiled():
                copying[0] = instruction(_reader())
            return super().__iter__()  # type: ignore[no-any-return]

    os.environ.__class__ = _Environ


def watch_arguments(recorder: UsageRecorder) -> None:
    """Notes whether the user's code reads the script's arguments."""

    def note() -> None:
        if not is_being_compiled():
            recorder.safely(lambda: recorder.asked_for("arguments", "", _reader()))

    class _Arguments(list[str]):
        def __getitem__(self, index: Any) -> Any:
            if index != 0:  # the program's name
                note()
            return super().__getitem__(index)

        def __iter__(self) -> Iterator[str]:
            note()
            return super().__iter__()

        def __contains__(self, word: object) -> bool:
            note()
            return super().__contains__(word)

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            return list, (self.copy(),)

    sys.argv = _Arguments(sys.argv)


_recorders: list[UsageRecorder] = []


def current_recorder() -> UsageRecorder | None:
    return _recorders[0] if _recorders else None


_unobserved = threading.local()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides from the hooks what this thread reads and writes for foldrunner itself."""
    _unobserved.is_on = True
    try:
        yield
    finally:
        vars(_unobserved).clear()


def start_recording(attempt: AttemptFolder) -> UsageRecorder:
    installed_folders()  # its first call opens files, which must not lead back into it through the hook
    recorder = UsageRecorder(attempt)
    _recorders.append(recorder)
    recorder.safely(recorder.catch_up)
    handlers = recorder.handlers

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event in handlers and not hasattr(_unobserved, "is_on"):  # Python calls this very often
            with unobserved():
                recorder.guard.hear(event, arguments)
                recorder.safely(handlers[event], *arguments)

    sys.addaudithook(hear)
    on_project_module(functools.partial(recorder.safely, recorder.note_module))
    _watch_variables(recorder)
    atexit.register(recorder.safely, recorder.end)
    atexit.register(recorder.safely, recorder.note_libraries)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=functools.partial(recorder.safely, recorder.catch_up),
            after_in_child=functools.partial(recorder.safely, recorder.after_fork),
        )
    return recorder
