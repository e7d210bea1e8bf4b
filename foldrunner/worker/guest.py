"""What foldrunner does inside a Python process that it did not start itself, such as a command or a rank."""

from __future__ import annotations

import atexit
import contextlib
import os
from pathlib import Path

from foldrunner.store.attempts import AttemptFolder
from foldrunner.store.records import ATTEMPT_VARIABLE
from foldrunner.worker.allocator import watch_allocator
from foldrunner.worker.imports import watch_imports
from foldrunner.worker.variables import pin_cards


def move_in() -> None:
    folder, imported = AttemptFolder(Path(os.environ[ATTEMPT_VARIABLE])), watch_imports()

    def note_imports() -> None:
        if imported:
            with contextlib.suppress(OSError):
                folder.write_imported(imported)

    atexit.register(note_imports)
    if os.environ.get("CUDA_VISIBLE_DEVICES"):
        pin_cards(folder)
        watch_allocator()
