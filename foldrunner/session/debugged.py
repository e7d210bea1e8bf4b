"""An attempt that someone watches: in the caller's process for `debug=True`, or under pdb for `foldrunner debug`."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import sys
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.records import ATTEMPT_VARIABLE, Result
from foldrunner.core.trial.failures import failed_by
from foldrunner.core.trial.generators import seeded_for_a_while
from foldrunner.core.trial.imports import find_by_name, stop_watching_imports
from foldrunner.core.trial.main import adopt, load_task, run_task
from foldrunner.core.trial.set_up import open_pdb, set_up_process
from foldrunner.core.trial.trial import Trial, current_trial
from foldrunner.shipping import load


def run_here(task: Callable[..., Any] | str, folder: AttemptFolder) -> Result:
    """Calls the caller's own object, not a copy. What it raises is passed on."""
    with _as_a_trial(folder) as trial:
        metrics = run_task(find_by_name(task) if isinstance(task, str) else task, trial)
    return Result("done", metrics, warnings=folder.warnings())


@contextlib.contextmanager
def _as_a_trial(folder: AttemptFolder) -> Iterator[Trial]:
    """Afterwards the process is the caller's again, with its generators as they were."""
    os.environ[ATTEMPT_VARIABLE] = str(folder.path)
    # By name, as a copy of a class would replace the methods of the caller's own when it is loaded.
    load.replayed_names.update(vars(sys.modules["__main__"]))
    try:
        with seeded_for_a_while(current_trial().seed):
            yield current_trial()
    finally:
        os.environ.pop(ATTEMPT_VARIABLE, None)
        current_trial.cache_clear()
        load.replayed_names.clear()
        stop_watching_imports()


def main() -> None:
    """Of the process that repeats a stored trial."""
    faulthandler.enable()
    trial = current_trial()
    adopt({"import_path": trial._spec.task.import_path, "argv": trial._spec.task.argv})
    frames: TracebackType | None = None
    try:
        set_up_process(is_first=True, seed=trial.seed)
        result = Result("done", run_task(load_task(trial), trial), warnings=trial._folder.warnings())
    except (Exception, SystemExit) as error:
        result, frames = failed_by(error, trial), error.__traceback__
    trial._folder.write_task_result(result)
    if frames:
        open_pdb(frames)
