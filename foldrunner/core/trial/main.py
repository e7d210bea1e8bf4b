"""The life of an attempt's process: a spec goes in, the task runs, one result comes out."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
import gc
import importlib
import io
import json
import os
import select
import sys
import threading
import time
import types
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from importlib.machinery import PathFinder
from typing import Any, NoReturn

import foldrunner
from foldrunner.core.store.attempts import IGNORED_SPLIT
from foldrunner.core.store.records import ATTEMPT_VARIABLE, OUT_OF_MEMORY, Result
from foldrunner.core.system.host_memory import own_resident_peak
from foldrunner.core.system.torch_cuda import started_cuda
from foldrunner.core.trial.allocator import allocator
from foldrunner.core.trial.generators import seed_unseeded
from foldrunner.core.trial.imports import find_by_name, watch_imports
from foldrunner.core.trial.metrics import MetricError, as_metrics, is_only_metrics, metrics_in_result
from foldrunner.core.trial.set_up import loader_of, own_watcher, set_up_process
from foldrunner.core.trial.trial import Restart, Trial, current_trial, quick_reports
from foldrunner.errors import FoldrunnerError


def adopt(start: dict[str, Any]) -> None:
    """Imports our own modules, and then takes the caller's import path and arguments."""
    for name in start.get("own_modules", ()):
        importlib.import_module(name)
    sys.path[:], sys.argv[:] = start["import_path"], start["argv"]
    watch_imports()


def load_task(
    trial: Trial, preloaded: Sequence[str] = (), start_over: Callable[[str], object] = lambda reason: None
) -> Callable[..., Any]:
    around = loading_user_code(preloaded, start_over)
    loaded: Callable[..., Any] = loader_of(trial._spec).load_task(trial._folder, trial._spec, around)
    if trial._spec.task.is_isolated_call:  # its generators are as the caller has them
        return loaded
    seed_unseeded([("task", loaded)], trial.seed)
    # Most of these were made here, as they would be alone. A Compose that is unseeded can only be the parent's.
    seed_unseeded([("script", dict(vars(sys.modules["__main__"])))], trial.seed, only_of_monai=True)
    return loaded


def main() -> None:
    _log_crashes()
    start, environment = json.loads(sys.argv[1]), dict(os.environ)
    is_early = ATTEMPT_VARIABLE not in environment
    adopt(start)
    # Also when not started early, so that results never depend on how a process was started.
    unfit = preload(start["libraries"], has_time=lambda: is_early and not _has_order())
    if is_early:
        if started_cuda() and not _has_order():  # it would hold a context on a card that is not its own yet
            os._exit(0)
        order = sys.stdin.readline()
        if not order:
            os._exit(0)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        own = json.loads(order)["env"]
        os.environ.update(own)
        environment |= own
    run_attempt(start, environment, unfit)


def _log_crashes() -> None:
    """Has a segfault leave its stack in the log. Our threads and the C frames would bury the task's last words."""
    if sys.version_info >= (3, 14):
        faulthandler.enable(all_threads=False, c_stack=False)
    else:
        faulthandler.enable(all_threads=False)


def _has_order() -> bool:
    """Whether a process that was started early has been told its attempt."""
    return bool(select.select([0], [], [], 0)[0])


def run_attempt(
    start: dict[str, Any], environment: dict[str, str], unfit: str | None = None, of_server: Sequence[str] = ()
) -> NoReturn:
    """Runs the task, writes its result and exits.

    `of_server` names the modules of the fork server, if this process is a fork of one.
    """
    _log_crashes()
    trial, pid, first_line = current_trial(), os.getpid(), None
    trial._result_writer = pid

    def start_over(reason: str) -> None:
        from foldrunner.core.system.interpreter import python_running

        trial._folder.events.add("cold start", reason)
        os.chdir(trial._spec.task.cwd)
        command = [*python_running(__name__), json.dumps(start | {"libraries": []})]
        os.execve(command[0], command, environment)

    if of_server and trial._spec.task.is_isolated_call:  # its server lasts, and under `spawn` has none of the libraries
        os.chdir(trial._spec.task.cwd)
        start = start | {"libraries": trial._spec.task.libraries}
        unfit, of_server = preload(start["libraries"], has_time=lambda: False), ()
    if unfit:
        start_over(unfit)
    try:
        set_up_process(is_first=True, seed=trial.seed)
        tasks = [load_task(trial, start["libraries"], start_over)]
        first_line = time.time()
        with quick_reports.written_by(trial._write):
            result = Result("done", run_task(tasks.pop(), trial))  # popped, so its objects are finalized first
    except Restart:
        result = Result("cancelled")
    except BaseException as error:
        if os.getpid() != pid:
            raise
        from foldrunner.core.trial.failures import failed_by

        result = failed_by(error, trial)
        if result.status in OUT_OF_MEMORY:
            own_watcher().after_failure(error, result.status)
    if os.getpid() != pid:  # the task forked, and the child came back here too
        sys.exit(0)
    if result.status == "done" and trial._folder.has_handled_sigterm():
        result = Result("crashed", error="it returned after a SIGTERM, so its numbers may be of unfinished training")
    allocator.write_account()
    imported, started = sorted(watch_imports()), trial._spec.started
    if of_server and result.status == "done" and not trial._spec.trial.is_prepare:
        _mention_late_imports(trial, [*of_server, *imported])
    trial._folder.write_task_result(
        replace(
            result,
            seconds=time.time() - started,
            startup_seconds=first_line - started if first_line else None,
            warnings=trial._folder.warnings(),
            resident_peak=own_resident_peak(),
        )
    )
    status = int(result.status != "done")
    if sys.platform == "win32":
        sys.exit(status)
    exit_quickly(status, imported)


def _mention_late_imports(trial: Trial, known: Sequence[str]) -> None:
    """Names large libraries that the fork server lacks. They are not added, as the task may set a variable first."""
    libraries = large_libraries_besides(known)
    if libraries:
        with contextlib.suppress(OSError):
            trial._folder.leave_notice(
                f"Trials import {', '.join(libraries)} anew each time, which the fork server could do once. "
                "Put the import statements in the task's first lines, or at the top of its file."
            )


def run_task(task: Callable[..., Any], trial: Trial) -> dict[str, float]:
    if not trial._spec.trial.is_prepare:
        returned = task(trial)
        if trial._folder.ignored_its_split(trial._spec):
            raise MetricError(f"The task's result does not count, as {IGNORED_SPLIT}.")
        return _final_metrics(returned, trial)
    loader_of(trial._spec).run_prepare(task, trial.data, trial._folder.trial.shared_file)
    return {}


def _final_metrics(returned: Any, trial: Trial) -> dict[str, float]:
    """Returns the metrics in a task's result, or else those last reported. A result that is more is stored whole."""
    metrics = metrics_in_result(returned, trial._spec.split.val_size)
    trial._warn(metrics.warnings())
    if metrics.undecided:
        with contextlib.suppress(OSError):
            trial._folder.write_undecided_metrics(metrics.undecided)
    if not is_only_metrics(returned) and trial._result_writer in (None, os.getpid()):  # and not a fork of the task
        store = find_by_name(foldrunner._STORE_RETURNED)
        try:
            store(trial._folder.trial.outcome_file(trial.attempt), returned)
        except (FoldrunnerError, OSError) as error:
            trial._warn({"returned": f"The task's result is not kept, but its files in trial.dir are. {error}"})
    if metrics.numbers or (returned is not None and is_only_metrics(returned)):
        return metrics.numbers
    return as_metrics(trial._last_reported()).numbers


def exit_quickly(status: int, user_modules: Iterable[str]) -> NoReturn:
    """Ends the process as Python would, but leaves libraries whole: taking torch apart idles a card for a second."""
    threading._shutdown()  # type: ignore[attr-defined]  # waits for threads that are not daemons
    _leave_operators_registered()
    atexit._run_exitfuncs()
    for name in ("__main__", *user_modules):
        _release_values(sys.modules.get(name))
    gc.collect()
    opened = [value for value in gc.get_objects() if issubclass(type(value), io.IOBase)]
    # A layer such as gzip writes its end only on closing, between the flush of the file above it and that below.
    layers = [file for file in opened if type(file).__module__ != "_io"]
    for method, files in (("flush", opened), ("close", layers), ("flush", [*opened, sys.stdout, sys.stderr])):
        for file in files:
            with contextlib.suppress(Exception):
                getattr(file, method)()
    ctypes.CDLL(None).fflush(None)
    os._exit(status)


def _leave_operators_registered() -> None:
    """Skips torch's unregistering of its operators at exit, which is slow and which nothing outside can see."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        call = finalizer.peek()
        if call and getattr(call[1], "__module__", None) == "torch.library":
            finalizer.atexit = False


def _release_values(module: types.ModuleType | None) -> None:
    """Runs their finalizers. Imports and definitions stay, as those may need them."""
    names = getattr(module, "__dict__", {})
    for name, value in reversed(list(names.items())):
        if not name.startswith("__") and not isinstance(value, (types.ModuleType, type, types.FunctionType, str, int)):
            names[name] = None


_PORT = "MASTER_PORT"
# In modules: torch and scikit-learn bring more than the first, and NumPy and pandas together fewer.
_SLOW_IMPORT, _LARGE_LIBRARY = 600, 100


def preload(libraries: Sequence[str], has_time: Callable[[], bool]) -> str | None:
    """Imports the task's libraries, and returns the reason if that has made this process unfit to run it."""
    gc.disable()  # collections during large imports are slow and find next to nothing
    try:
        for name in libraries:
            importlib.import_module(name)
        if "torch" in sys.modules and has_time():
            name = "torch._dynamo"  # the first optimizer imports it, which takes as long as a small trial
            importlib.import_module(name)
    except Exception as error:
        return f"importing {name} ahead of it raised {type(error).__name__}"
    finally:
        gc.freeze()  # later collections skip these objects, and a fork need not copy their pages
        gc.enable()
    return None


def large_libraries_besides(known: Collection[str]) -> list[str]:
    """Returns the loaded libraries with no module among the `known`, if together they take long to import."""
    if len(sys.modules) - len(known) < _SLOW_IMPORT:  # spares a short trial the count
        return []
    passed_over = {name.partition(".")[0] for name in known} | sys.stdlib_module_names
    sizes = Counter(name.partition(".")[0] for name in list(sys.modules))
    late = {library: size for library, size in sizes.items() if library not in passed_over}
    if sum(late.values()) < _SLOW_IMPORT:
        return []
    return sorted(library for library, size in late.items() if size >= _LARGE_LIBRARY)


@contextlib.contextmanager
def loading_user_code(preloaded: Sequence[str], start_over: Callable[[str], object]) -> Iterator[None]:
    """Calls `start_over` if the code changes a variable or the path that a library loaded ahead of it may depend on."""
    early = {name.partition(".")[0] for name in preloaded}
    path_before, variables_before = list(sys.path), dict(os.environ)
    try:
        yield
    finally:  # the code may also have failed for that reason
        for name in sorted({*variables_before, *os.environ} - {_PORT}) if early else ():
            if os.environ.get(name) != variables_before.get(name):
                start_over(f"it sets {name} as it is imported")
    if _PORT in variables_before:  # a fixed one at the top of a script would be every trial's
        os.environ[_PORT] = variables_before[_PORT]
    added = [entry for entry in sys.path if entry not in path_before and sys.path.index(entry) < len(path_before)]
    for name in early if added else ():
        if (spec := PathFinder.find_spec(name, added)) and spec.origin not in (None, sys.modules[name].__file__):
            start_over(f"it puts another {name} on the import path")
