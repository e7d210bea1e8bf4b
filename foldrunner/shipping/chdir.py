"""Lets a script's top level run again although its own `os.chdir` has already led to the working directory."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def where_it_was_launched(script: str) -> Iterator[None]:
    """Afterwards, the working directory is again the one that the caller had at the call."""
    at_call = os.getcwd()
    as_typed = os.sep + os.path.normpath(sys.argv[0])
    launched_in = script.removesuffix(as_typed) or os.sep
    try:
        if script.endswith(as_typed) and os.path.isdir(launched_in):
            os.chdir(launched_in)
            yield
        else:  # an absolute path does not say where the script was launched, and the folder may be gone
            with retracing_steps_to(Path(at_call)):
                yield
    finally:
        os.chdir(at_call)


@contextlib.contextmanager
def retracing_steps_to(goal: Path) -> Iterator[None]:
    """The first relative step leads to the place where it must have led the caller. Any other is plain.

    So is every call after the block, which matters to a script that has `from os import chdir`.
    """
    plain_chdir = os.chdir
    is_place_known = False

    @functools.wraps(plain_chdir)
    def chdir(path: Any) -> None:
        nonlocal is_place_known
        if not is_place_known and isinstance(path, (str, bytes, os.PathLike)) and os.fspath(path):
            step = Path(os.path.normpath(os.fsdecode(path)))
            names = tuple(part for part in step.parts if part != os.pardir)
            if not names:
                return  # only upwards: the caller went there already
            for folder in (goal, *goal.parents):
                if folder.parts[-len(names) :] == names:
                    path = folder
                    break
        plain_chdir(path)
        is_place_known = True

    os.chdir = chdir
    try:
        yield
    finally:
        is_place_known = True
        if os.chdir is chdir:
            os.chdir = plain_chdir
