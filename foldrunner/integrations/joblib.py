"""Importing this module registers the joblib backend `"foldrunner"`: a fresh, budgeted process for every call.

Example:
    >>> with joblib.parallel_config(backend="foldrunner", gpu_memory="4GiB"):
    ...     scores = cross_validate(classifier, X, y)
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
import pickle
import random
import shutil
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from joblib import register_parallel_backend
from joblib.parallel import FallbackToBackend, ParallelBackendBase, SequentialBackend, ThreadingBackend

from foldrunner.core.options.declaring import declared_in, refuse_unknown
from foldrunner.core.options.run_options import Options, Policy, Splitting
from foldrunner.core.scheduler.gpu_pool import open_pool
from foldrunner.core.scheduler.loop import most_at_once
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import Result
from foldrunner.core.system.host import usable_cores
from foldrunner.data.splits import Split
from foldrunner.errors import ArgumentError, FoldrunnerError
from foldrunner.session.call_folder import Call, CallFolder
from foldrunner.session.call_output import CallOutput
from foldrunner.session.session import check_out, refuse_recursion
from foldrunner.shipping.packing import Packer
from foldrunner.shipping.served import Served
from foldrunner.shipping.surroundings import Surroundings

__all__: list[str] = []

_AS_MANY_AS_FIT = 2**20  # joblib takes only a number as the default of n_jobs
_WITHOUT_MEANING = {
    "on_oom": "a call has no parameters to change",
    "fail_fast": "joblib always stops at a failure",
    "track": "a call has no parameters or metrics to track",
}
_OPTION_NAMES = declared_in(Options) | dict.fromkeys(("seed", "out", "progress", "initializer", "initargs"))


@dataclass(frozen=True)
class _CalledOnLoad:
    """Unpickles as the value of a call, which is thus made in the process that loads it."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


@dataclass(frozen=True)
class _Settings:
    options: Options
    seed: int | None
    out: Path | None
    policy: Policy
    initializer: _CalledOnLoad | None


def _checked_settings(
    *,
    seed: int | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: bool = False,
    initializer: Callable[..., Any] | None = None,
    initargs: Iterable[Any] = (),
    **options: Any,
) -> _Settings:
    for name, reason in _WITHOUT_MEANING.items():
        if name in options:
            raise ArgumentError(f"The joblib backend takes no {name}: {reason}.")
    refuse_unknown(options, _OPTION_NAMES)
    check_out(os.curdir if out == "" else out)
    if initializer is not None and not callable(initializer):
        raise ArgumentError(f"initializer={initializer!r} must be a function.")
    if initializer is not None and not isinstance(initargs, Iterable):
        raise ArgumentError(f"initargs={initargs!r} must be a tuple of the initializer's arguments.")
    return _Settings(
        Options(**options),
        None if seed is None else Splitting(seed=seed).seed,
        None if out is None else Path(out).expanduser().absolute(),
        Policy(on_change="keep", progress=progress),
        None if initializer is None else _CalledOnLoad(initializer, tuple(initargs)),
    )


class _Backend(ParallelBackendBase):  # type: ignore[misc]
    default_n_jobs = _AS_MANY_AS_FIT
    supports_retrieve_callback = True
    supports_inner_max_num_threads = True

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """Returns at least 2, since at 1 joblib makes the calls in this process. The scheduler keeps the real limit."""
        return max(2, _most_at_once(n_jobs) or max(4, usable_cores()))


class _ConfiguredBackend(_Backend):
    """Takes `run_folds`' resource options, `seed`, `out` and `progress`, and joblib's `initializer` and `initargs`."""

    def __init__(self, *, nesting_level: int | None = None, **options: Any) -> None:
        super().__init__(nesting_level=nesting_level)
        self._settings = _checked_settings(**options)
        self._given = options

    def configure(
        self,
        n_jobs: int = 1,
        parallel: Any = None,
        prefer: str | None = None,
        temp_folder: str | None = None,
        **of_parallel: Any,
    ) -> int:
        """Hands each `Parallel` a backend of its own, since several may be at work in one `parallel_config`."""
        most = _most_at_once(n_jobs)
        if prefer == "threads":  # small calls, such as the trees of a forest that a search refits
            raise FallbackToBackend((ThreadingBackend if most else SequentialBackend)(nesting_level=self.nesting_level))
        refuse_recursion()
        settings = self._settings
        if own := {name: value for name, value in of_parallel.items() if name in _OPTION_NAMES}:
            settings = _checked_settings(**(self._given | own))  # the rest is for joblib's own backends
        options = settings.options
        options = replace(options, n_jobs=most, cpus=options.cpus or self.inner_max_num_threads)
        temp_folder = temp_folder or os.environ.get("JOBLIB_TEMP_FOLDER")
        raise FallbackToBackend(_ParallelsBackend(replace(settings, options=options), temp_folder))


def _most_at_once(n_jobs: int | None) -> int | None:
    if n_jobs == 0:
        raise ArgumentError("n_jobs=0 allows no process. Pass 1 or more, -1 for one per core, or leave it out.")
    if n_jobs is None or n_jobs == _AS_MANY_AS_FIT:
        return None
    return n_jobs if n_jobs > 0 else max(1, usable_cores() + 1 + n_jobs)


class _ParallelsBackend(_Backend):
    """Serves one `Parallel`, with a run for each time that it is called."""

    def __init__(self, settings: _Settings, temp_folder: str | None) -> None:
        super().__init__(nesting_level=0)
        self._settings = settings
        self._temp_folder = temp_folder

    def start_call(self) -> None:
        self._run = _Run(self._settings, self._temp_folder)

    def submit(self, func: Callable[[], Any], callback: Callable[[Future[Any]], None]) -> Future[Any]:
        future: Future[Any] = Future()
        future.add_done_callback(callback)
        self._run.add(func, future)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        # Not future.result(): joblib drops the traceback of what is raised here, but not that of its cause.
        if error := out.exception():
            if error.__traceback__ and not isinstance(error, FoldrunnerError):
                _keep_frames(error)
            raise error
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self._run.close()

    def stop_call(self) -> None:
        self._run.close()


class _TrialTraceback(Exception):
    """Shows where in the trial's process the exception below was raised."""


def _keep_frames(error: BaseException) -> None:
    frames = _TrialTraceback(f"{type(error).__name__} in the trial's process").with_traceback(error.__traceback__)
    frames.__context__, frames.__cause__ = error.__context__, error.__cause__
    frames.__suppress_context__ = error.__suppress_context__
    error.__cause__ = frames


class _Closed(Exception):
    """Leaves a call's scheduler, which ends its processes on the way out."""


class _Run:
    """Makes the calls of one `Parallel` in one folder. Each has a thread, which waits for its turn."""

    def __init__(self, settings: _Settings, temp_folder: str | None) -> None:
        self._settings = settings
        with open_pool(settings.options) as pool:  # so that options which cannot work fail before any call
            self._at_once = most_at_once(settings.options, pool) or 2 * max(4, usable_cores())
        self._turns = threading.Semaphore(self._at_once)
        self._seed = random.SystemRandom().getrandbits(32) if settings.seed is None else settings.seed
        self._folder = CallFolder(settings.out and RunFolder.new_under(settings.out).path, temp_folder)
        self._numbers = itertools.count()
        self._threads: set[threading.Thread] = set()
        self._done: list[Result] = []
        self._is_closed = False

    def add(self, function: Callable[[], Any], future: Future[Any]) -> None:
        sent: object = function
        if initializer := self._settings.initializer:
            # As in joblib's own workers, it runs before the call is unpickled and its modules are imported.
            sent = _CalledOnLoad(operator.getitem, ((initializer, function), 1))
        number, served = next(self._numbers), Served()
        try:
            with served.packing():
                subject = "The call or its initializer" if initializer else "The call"
                payload = Packer(None, sends_main=False).pack_input(sent, subject)
        except FoldrunnerError as error:
            served.close()
            future.set_exception(error)
            return
        name = f"call {number}"
        output = CallOutput(name, progress=self._settings.policy.progress)
        surroundings = pickle.dumps(Surroundings(served.stand_in(output), is_mapped=True))
        seed = Split(0, number).info(self._seed).seed
        call = Call(name, f"c{number:011}", {"call": number}, [payload], surroundings, seed, at_once=self._at_once)
        thread = threading.Thread(
            target=self._make, args=[call, output, served, future], name="foldrunner", daemon=True
        )
        self._threads.add(thread)
        thread.start()

    def _make(self, call: Call, output: CallOutput, served: Served, future: Future[Any]) -> None:
        options, policy = self._settings.options, self._settings.policy
        try:
            with self._turns, contextlib.closing(served):
                self._stop_if_closed()
                ended = self._folder.run(call, options, policy, output, served, self._done, self._stop_if_closed)
                value = self._folder.value_of(call.name, ended, names_lack_of_memory=False)
            if self._settings.out is None:
                shutil.rmtree(ended.state.folder.work, ignore_errors=True)
        except BaseException as error:
            future.set_exception(error)  # once the run is closed, joblib no longer listens
        else:
            future.set_result(value)
        finally:
            self._threads.discard(threading.current_thread())

    def _stop_if_closed(self) -> None:
        if self._is_closed:
            raise _Closed

    def close(self) -> None:
        self._is_closed = True
        for thread in self._threads.copy() - {threading.current_thread()}:
            thread.join()
        self._folder.close()


register_parallel_backend("foldrunner", _ConfiguredBackend)
