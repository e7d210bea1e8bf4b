"""Gives a trial of Hydra or joblib its input, and brings its return value or exception back to the parent."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import re
import types
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, BinaryIO

import cloudpickle

from foldrunner.core.store import files, mapped
from foldrunner.core.store.states import TrialState
from foldrunner.core.trial.imports import find_by_name
from foldrunner.core.trial.metrics import as_number
from foldrunner.core.trial.trial import Trial
from foldrunner.errors import FoldrunnerError, TaskError
from foldrunner.shipping import load

_MOST_METRICS = 1000
_DEEPEST_METRIC = 4
_LONGEST_SEQUENCE = 16  # a longer one is a curve or a prediction, not several objectives


class TrialFailed(FoldrunnerError):
    """A trial gave no value and no exception of its own, as when it was killed."""


def load_input(trial: Trial) -> Any:
    return mapped.load(trial._folder.trial.input_file)


def run_input(trial: Trial) -> dict[str, float] | None:
    """Calls the trial's input, a function without arguments. This is the task of joblib's trials."""
    return store_outcome(trial, lambda: load_input(trial)())


def store_outcome(trial: Trial, work: Callable[[], Any], hidden: Collection[str] = ()) -> dict[str, float] | None:
    """Stores what `work` returns or raises, without the values of the `hidden` variables. Gives the metrics in it."""
    file = trial._folder.trial.outcome_file(trial.attempt)

    def store(outcome: Any) -> None:
        if os.getpid() == trial._result_writer:  # not a fork that came back here too, nor another rank
            with files.publishing(file, private=True) as opened:
                _Pickler(opened, hidden).dump(outcome)

    try:
        value = work()
    except Exception as error:
        with contextlib.suppress(Exception):  # the parent then reports the error's text
            store(error)
        raise
    try:
        store(value)
    except OSError:
        raise
    except Exception as error:
        raise TaskError(f"The returned {type(value).__name__} cannot be pickled for the parent: {error}.") from None
    return _numbers_in(value) or None


def returned_value(state: TrialState) -> Any:
    """Loads the value that a done trial returned."""
    try:
        return _load(state)
    except Exception as error:
        raise TrialFailed(
            f"{state.trial.describe()} is done, but the value it returned cannot be loaded: {error!r}. Rerun it."
        ) from None


def failure_of(state: TrialState) -> Exception:
    """Returns the trial's own exception, with its frames and causes, or else a `TrialFailed` that names the cause."""
    if state.status in ("error", "gpu_oom", "ram_oom"):
        with contextlib.suppress(Exception):
            if isinstance(error := _load(state), Exception):
                return error
    cause = f": {state.result.error}" if state.result.error else ""
    log = f"\nLog: {state.latest.log}" if state.latest else ""
    return TrialFailed(f"{state.trial.describe()}: {state.status}{cause}{log}")


def _load(state: TrialState) -> Any:
    with open(state.folder.outcome_file(state.attempts), "rb") as file:
        return _Unpickler(file).load()


def _numbers_in(value: Any) -> dict[str, float]:
    found: dict[str, float] = {}

    def visit(item: Any, path: tuple[object, ...]) -> None:
        if len(path) > _DEEPEST_METRIC or len(found) == _MOST_METRICS:
            return
        with contextlib.suppress(Exception):  # reading a config's item can fail, and no metric is worth the job
            if isinstance(item, Mapping):
                for key in item:
                    visit(item[key], (*path, key))
            elif isinstance(item, (list, tuple)):
                for index, inner in enumerate(item if len(item) <= _LONGEST_SEQUENCE else ()):
                    visit(inner, (*path, index))
            elif (number := as_number(item)) is not None:
                found[".".join(map(str, path))] = number

    visit(value, () if isinstance(value, Mapping) else ("score",))
    return found


def _check_digits(text: str) -> int:
    """Returns a checksum that is long enough to notice another value, and too short to find a secret by."""
    return zlib.crc32(text.encode(errors="replace")) & 0xFFFF


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles an outcome, and stores the name of a hidden variable wherever a string holds its value."""

    def __init__(self, file: BinaryIO, hidden: Collection[str]) -> None:
        super().__init__(file, protocol=5)
        self._names = {os.environ[name]: name for name in hidden if os.environ.get(name)}
        longest_first = sorted(self._names, key=len, reverse=True)  # one value may begin with another
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def persistent_id(self, value: Any) -> bytes | None:
        if type(value) is not str or not self._names or not self._pattern.search(value):
            return None
        pieces = self._pattern.split(value)
        pieces[1::2] = [[self._names[piece], _check_digits(piece)] for piece in pieces[1::2]]
        return json.dumps(pieces).encode()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (BaseException, types.TracebackType)):
            from tblib.pickling_support import pickle_exception, pickle_traceback

            return pickle_exception(value) if isinstance(value, BaseException) else pickle_traceback(value)
        if isinstance(value, (type, types.FunctionType)) and _is_of_the_script(value):
            return NotImplemented  # by name, so that the parent gets its own class back
        reduced = mapped.reduce_for_mapping(value)  # takes tensors off the GPU, where the parent has no context
        return super().reducer_override(value) if reduced is NotImplemented else reduced


def _is_of_the_script(value: type | types.FunctionType) -> bool:
    if value.__module__ != "__main__" or value.__qualname__.partition(".")[0] not in load.replayed_names:
        return False
    try:
        return find_by_name(f"__main__:{value.__qualname__}") is value
    except AttributeError:
        return False


class _Unpickler(pickle.Unpickler):
    """Puts the hidden variables' values back, or `$NAME` where a variable has changed since."""

    def persistent_load(self, stored: bytes) -> str:
        pieces = json.loads(stored)
        pieces[1::2] = [
            os.environ[name] if _check_digits(os.environ.get(name, "")) == digits else f"${name}"
            for name, digits in pieces[1::2]
        ]
        return "".join(pieces)
