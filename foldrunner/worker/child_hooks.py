"""Where `sitecustomize` leads: a Python process that foldrunner did not start itself, such as a command or a rank."""

from __future__ import annotations

import os
from pathlib import Path

from foldrunner.store.allocators import AllocatorFiles
from foldrunner.store.attempts import AttemptFolder
from foldrunner.store.records import ATTEMPT_VARIABLE
from foldrunner.system import SUPERVISOR_VARIABLE
from foldrunner.worker.allocator import allocator, watched_folder
from foldrunner.worker.as_called import join_call_as_a_script
from foldrunner.worker.leaks.watcher import watch_memory
from foldrunner.worker.post_mortem import catch_failure_if_debugged
from foldrunner.worker.process_setup import set_up_process


def install_hooks() -> None:
    if ATTEMPT_VARIABLE in os.environ:
        _join_the_attempt()
        return
    # Under `foldrunner diagnose` it is only watched.
    if AllocatorFiles(watched_folder().path).orders().cards:
        allocator.install()
    watch_memory()


def _join_the_attempt() -> None:
    join_call_as_a_script(AttemptFolder(Path(os.environ[ATTEMPT_VARIABLE])))
    catch_failure_if_debugged()
    set_up_process(is_first=os.environ.get(SUPERVISOR_VARIABLE) == str(os.getppid()))
