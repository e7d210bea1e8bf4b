"""Every error and warning that foldrunner raises on purpose, and the phrases that their messages share.

One base class lets a front end tell a user's mistake, which needs only its message, from a bug.
"""

from __future__ import annotations

import contextlib
import difflib
import os
import sys
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from foldrunner.results.run import Run


class FoldrunnerError(Exception):
    """Base of foldrunner's errors. The message names the cause and the remedy."""


class ArgumentError(FoldrunnerError, ValueError):
    """An argument has a value that cannot be used."""


class CallError(FoldrunnerError, TypeError):
    """An argument is misspelt, missing or in the wrong place."""


class DataError(FoldrunnerError, ValueError):
    """The data or its splits cannot be used."""


class TaskError(FoldrunnerError):
    """The task cannot be run in another process."""


class TrialFailed(FoldrunnerError):
    """A trial gave no value and no exception of its own, as when it was killed."""


class GpuError(FoldrunnerError):
    """The driver is broken, or the cards cannot give what was asked."""


class FolderError(FoldrunnerError):
    """The run folder cannot be read, written or resumed."""


class SlurmError(FoldrunnerError):
    """SLURM cannot be reached, or has refused a request."""


class RunFailed(FoldrunnerError):
    """No trial is done, or `fail_fast` stopped the run. `run` holds what there is."""

    def __init__(self, message: str, run: Run) -> None:
        super().__init__(message)
        self.run = run

    def __reduce__(self) -> tuple[type[RunFailed], tuple[str, Run]]:
        return RunFailed, (str(self), self.run)


class FoldrunnerWarning(UserWarning):
    """Something that bears on how far the results can be trusted."""


def warn(message: str) -> None:
    """Warn at the first line of the call stack that is not foldrunner's."""
    ours = (os.path.dirname(__file__) + os.sep, contextlib.__file__)
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(ours):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, FoldrunnerWarning, stacklevel=level)


def listing(items: Iterable[object], most: int = 8, separator: str = ", ") -> str:
    """The first few items, and a count of the rest."""
    texts = [str(item) for item in items]
    rest = f"{separator}and {len(texts) - most} more" if len(texts) > most else ""
    return separator.join(texts[:most]) + rest


def suggest(wrong: object, known: Iterable[object], most: int = 8) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    names = {str(name).casefold(): str(name) for name in known}
    near = difflib.get_close_matches(str(wrong).casefold(), names, n=1)
    if near:
        return f"Did you mean {names[near[0]]!r}?"
    return f"Known: {listing(map(repr, names.values()), most)}." if names else "There are none."


def suggest_file(missing: str | os.PathLike[str]) -> str:
    """A sentence that offers the nearest name in the same folder."""
    folder, name = os.path.split(missing)
    with contextlib.suppress(OSError):
        near = difflib.get_close_matches(name, os.listdir(folder or os.curdir), n=1)
        if near:
            return f"Did you mean {near[0]!r}?"
    return "Check the path."
