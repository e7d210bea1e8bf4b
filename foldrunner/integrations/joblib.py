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
import queue
import random
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from joblib import register_parallel_backend
from joblib.parallel import FallbackToBackend, ParallelBackendBase, SequentialBackend, ThreadingBackend

from foldrunner.core.options.declaring import declared_in, refuse_unknown
from foldrunner.core.options.run_options import Options, Policy, Splitting
from foldrunner.core.run.source import Request, Source
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import Result, TrialRef
from foldrunner.core.store.states import TrialState
from foldrunner.core.system.host import usable_cores
from foldrunner.data.splits import Split
from foldrunner.errors import ArgumentError, FoldrunnerError
from foldrunner.integrations.call_io import TrialFailed, failure_of, returned_value, run_input
from foldrunner.session.plan import Plan, make_plan
from foldrunner.session.session import check_out, open_session, refuse_recursion
from foldrunner.shipping.packing import Packer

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
    """Leaves the scheduler, which ends its processes on the way out."""


class _Run(Source[Plan]):
    """Feeds the calls of one `Parallel` to a session, as the folds of one config. The session has its own thread."""

    def __init__(self, settings: _Settings, temp_folder: str | None) -> None:
        self._settings = settings
        # As under joblib's own processes, what the script defines is sent and the script is not run again.
        self._packer = Packer(None, sends_main=False)
        seed = random.SystemRandom().getrandbits(32) if settings.seed is None else settings.seed
        self._plan = replace(
            make_plan(run_input, None, Splitting(seed=seed), packer=self._packer), splits_may_grow=True
        )
        if settings.out:
            self._folder = RunFolder.new_under(settings.out)
        else:
            self._folder = RunFolder(tempfile.mkdtemp(prefix="foldrunner-", dir=temp_folder))
        self._keeps_folder = settings.out is not None
        self._numbers = itertools.count()
        self._futures: dict[int, Future[Any]] = {}
        self._waiting: queue.SimpleQueue[tuple[Split, bytes]] = queue.SimpleQueue()
        self._wake = threading.Event()
        self._closed = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._serve, name="foldrunner", daemon=True)
        self._thread.start()

    def add(self, call: Callable[[], Any], future: Future[Any]) -> None:
        sent: object = call
        if initializer := self._settings.initializer:
            # As in joblib's own workers, it runs before the call is unpickled and its modules are imported.
            sent = _CalledOnLoad(operator.getitem, ((initializer, call), 1))
        try:
            packed = self._packer.pack_input(sent, "The call or its initializer" if initializer else "The call")
        except FoldrunnerError as error:
            future.set_exception(error)
            return
        number = next(self._numbers)
        self._futures[number] = future
        self._waiting.put((Split(0, number), packed))
        self._wake.set()
        self._fail_if_broken()

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _serve(self) -> None:
        try:
            with open_session(self._folder.path, self._settings.options, self._settings.policy) as session:
                while self._wake.wait():
                    self._wake.clear()
                    if stopped := session.run(self).stopped:
                        raise TrialFailed(f"The calls were not all made: {stopped}.")
        except _Closed:
            pass
        except BaseException as error:
            self._error = error
            self._fail_if_broken()
        finally:
            self._clean_up()

    def ask(self, running: Mapping[str, AttemptFolder]) -> Request[Plan]:
        if self._closed:
            raise _Closed
        calls = [self._waiting.get() for _ in range(self._waiting.qsize())]
        if not calls:
            return Request()
        splits = [split.info(self._plan.seed) for split, _ in calls]
        # No call is ever resumed, so its place stands in for a digest of it.
        config = replace(self._plan.configs[0], inputs={split.name: split.name for split in splits})
        inputs = {TrialRef(config, split).id: packed for split, (_, packed) in zip(splits, calls, strict=True)}
        return Request(replace(self._plan, configs=[config], splits=[split for split, _ in calls], inputs=inputs))

    def tell(self, trial: TrialRef, result: Result) -> None:
        if self._closed or result.status == "cancelled":
            return
        folder, future = self._folder.trial(trial.id), self._futures.pop(trial.split.fold)
        attempt = folder.attempts()[-1]
        state = TrialState(trial, folder, result, attempt)
        folder.input_file.unlink()  # it holds a copy of the data
        try:
            if result.status != "done":
                self._keeps_folder = True  # for the log that the message names
                raise failure_of(state)
            value = returned_value(state)
        except Exception as error:
            future.set_exception(error)
            return
        with contextlib.suppress(OSError, ValueError), open(attempt.log, errors="replace") as output:
            shutil.copyfileobj(output, sys.stderr)  # else a warning that a fit did not converge would go unseen
        if self._settings.out is None:
            shutil.rmtree(folder.work, ignore_errors=True)
        future.set_result(value)

    def _fail_if_broken(self) -> None:
        with contextlib.suppress(KeyError):  # both threads take from it until it is empty
            while self._error:
                self._futures.popitem()[1].set_exception(self._error)

    def _clean_up(self) -> None:
        if not self._keeps_folder:
            shutil.rmtree(self._folder.path, ignore_errors=True)
        elif self._folder.has_manifest():
            for trial in self._folder.manifest().trials():
                self._folder.trial(trial.id).input_file.unlink(missing_ok=True)


register_parallel_backend("foldrunner", _ConfiguredBackend)
