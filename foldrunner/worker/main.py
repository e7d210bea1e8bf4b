"""The life of an attempt's process: a spec goes in, the task runs, one result comes out."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from foldrunner.store.records import OUT_OF_MEMORY, Result
from foldrunner.system.memory import own_resident_peak
from foldrunner.worker import payload
from foldrunner.worker.allocator import watch_allocator
from foldrunner.worker.checkpoints import Restart
from foldrunner.worker.failures import memory_failure
from foldrunner.worker.imports import watch_imports
from foldrunner.worker.metrics import MetricError, returned_metrics
from foldrunner.worker.seeding import seed_everything
from foldrunner.worker.trial import Trial, current_trial

_MAX_ERROR_CHARACTERS = 2000


def load_task(trial: Trial) -> Callable[..., Any]:
    task = trial._spec.task
    sys.path[:] = task.import_path
    sys.argv[:] = task.argv
    seed_everything(trial.seed)
    file = trial._run.payload_file(task.payload) if task.payload else trial._folder.trial.input_file
    loaded = payload.load_task(file)
    return payload.find_by_name(task.name) if task.kind == "name" else loaded


def _run(trial: Trial) -> dict[str, float]:
    task = load_task(trial)
    if not trial._spec.trial.is_prepare:
        return returned_metrics(task(trial), trial._reported)
    from foldrunner.worker.preparing import run_prepare

    run_prepare(task, trial._data, trial._folder.trial.shared_file)
    return {}


def main() -> None:
    faulthandler.enable()  # a segfault then leaves its Python stack in the log
    trial = current_trial()
    allocator = watch_allocator() if trial._spec.cards else None
    imported = watch_imports()
    pid = os.getpid()
    try:
        result = Result("done", _run(trial))
    except Restart:
        result = Result("cancelled")
    except BaseException as error:
        if os.getpid() != pid:
            raise
        result = _failure(error)
        if result.status in OUT_OF_MEMORY:
            with contextlib.suppress(MemoryError):
                trial._note_findings(trial._inspector.after_failure(error))
    if os.getpid() != pid:  # the task forked, and the child came back here too
        return
    if allocator:
        allocator.write_reading()
    seconds = time.time() - trial._spec.started
    trial._folder.write_result(
        replace(result, seconds=seconds, imported=dict(imported), resident_peak=own_resident_peak())
    )
    sys.exit(0 if result.status == "done" else 1)


def _failure(error: BaseException) -> Result:
    frames = error.__traceback__
    ours = os.path.dirname(__file__)
    while frames and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    with contextlib.suppress(OSError, ValueError):  # the log's disk may be full, or stderr closed
        traceback.print_exception(type(error), error, frames)
    if isinstance(error, SystemExit):
        return Result("error", error=f"the task called sys.exit({error.code!r}) instead of returning")
    if isinstance(error, MetricError):
        return Result("error", error=str(error))
    text = "".join(traceback.format_exception_only(type(error), error)).strip()
    wrapped = "".join(traceback.format_exception_only(error.__cause__)) if error.__cause__ else ""
    return Result(memory_failure(text + wrapped) or "error", error=text[:_MAX_ERROR_CHARACTERS])
