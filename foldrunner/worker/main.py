"""The life of an attempt's process: a spec goes in, the task runs, one result comes out."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import select
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from foldrunner.store.attempts import IGNORED_SPLIT
from foldrunner.store.records import ATTEMPT_VARIABLE, OUT_OF_MEMORY, Result
from foldrunner.system.host_memory import own_resident_peak
from foldrunner.system.interpreter import python_running
from foldrunner.system.supervisor import close_input
from foldrunner.system.torch_cuda import started_cuda
from foldrunner.worker import payload
from foldrunner.worker.allocator import allocator
from foldrunner.worker.as_called import loading_as_called
from foldrunner.worker.checkpoints import Restart
from foldrunner.worker.failures import failed_by
from foldrunner.worker.fast_exit import exit_quickly
from foldrunner.worker.held_generators import seed_unseeded
from foldrunner.worker.hooks.imports import watch_imports
from foldrunner.worker.leaks.watcher import own_watcher
from foldrunner.worker.metrics import MetricError, as_metrics, returned_metrics
from foldrunner.worker.preload import large_libraries_besides, loading_user_code, preload
from foldrunner.worker.process_setup import set_up_process
from foldrunner.worker.quick_reports import quick_reports
from foldrunner.worker.trial import Trial, current_trial


def adopt(start: dict[str, Any]) -> None:
    """Look like the caller's process."""
    sys.path[:], sys.argv[:] = start["import_path"], start["argv"]
    watch_imports()


def load_task(
    trial: Trial, preloaded: Sequence[str] = (), start_over: Callable[[str], object] = lambda reason: None
) -> Callable[..., Any]:
    task = trial._spec.task
    with loading_as_called(trial._folder) as snapshot, loading_user_code(preloaded, start_over):
        loaded = payload.load_task(
            trial._run.payload_file(task.payload) if task.payload else trial._folder.trial.input_file,
            snapshot.content("prepare" if trial._spec.trial.is_prepare else "task") if snapshot else None,
            snapshot.variables if snapshot else None,
        )
        if task.kind == "name":
            loaded = payload.find_by_name(task.name)
    seed_unseeded([("task", loaded)], trial.seed)
    # Most of these were made here, as they would be alone. A Compose that is unseeded can only be the parent's.
    seed_unseeded([("script", dict(vars(sys.modules["__main__"])))], trial.seed, only_of_monai=True)
    return loaded


def main() -> None:
    faulthandler.enable(all_threads=False)  # a segfault then leaves its stack in the log, without our own threads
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
        close_input()
        own = json.loads(order)["env"]
        os.environ.update(own)
        environment |= own
    run_attempt(start, environment, unfit)


def _has_order() -> bool:
    """Whether a process that was started early has been told its attempt."""
    return bool(select.select([0], [], [], 0)[0])


def run_attempt(
    start: dict[str, Any], environment: dict[str, str], unfit: str | None = None, of_server: Sequence[str] = ()
) -> NoReturn:
    """`of_server` names the modules of the fork server, if this process is a fork of one."""
    faulthandler.enable(all_threads=False)
    trial, pid, first_line = current_trial(), os.getpid(), None
    trial._result_writer = pid

    def start_over(reason: str) -> None:
        trial._folder.note_cold_start(reason)
        os.chdir(trial._spec.task.cwd)
        command = [*python_running(__name__), json.dumps(start | {"libraries": []})]
        os.execve(command[0], command, environment)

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
        result = failed_by(error, trial)
        if result.status in OUT_OF_MEMORY:
            own_watcher().after_failure(error, result.status)
    if os.getpid() != pid:  # the task forked, and the child came back here too
        sys.exit(0)
    if result.status == "done" and trial._folder.has_handled_sigterm():
        result = Result("crashed", error="it returned after a SIGTERM, so its numbers may be of unfinished training")
    allocator.write_account()
    imported, started = sorted(watch_imports()), trial._spec.started
    if of_server and not trial._spec.trial.is_prepare:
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
    """They are not added to the server's, as the task may set a variable for one before it imports it."""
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
    from foldrunner.worker.preparing import run_prepare

    run_prepare(task, trial.data, trial._folder.trial.shared_file)
    return {}


def _final_metrics(returned: Any, trial: Trial) -> dict[str, float]:
    metrics = returned_metrics(returned)
    numbers = metrics.numbers
    if returned is None or (metrics.left_out and not numbers):
        numbers = as_metrics(trial._last_reported()).numbers
    if metrics.left_out and not numbers and trial._spec.split.needs_metrics:
        what = next(iter(metrics.left_out.values()))
        raise MetricError(f"The task returned {what}. Return a number, a mapping of names to numbers, or None.")
    trial._warn(metrics.warnings())
    return numbers
