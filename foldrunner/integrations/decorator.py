"""`isolated`: a fresh, budgeted process for every call of a function, in code that has a loop of its own."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import types
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal, ParamSpec, TypeVar, overload

from foldrunner.core.options.checks import public
from foldrunner.core.options.declaring import take
from foldrunner.core.options.run_options import Options, Policy
from foldrunner.core.store.records import ATTEMPT_VARIABLE
from foldrunner.errors import ArgumentError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@overload
def isolated(function: Callable[_Arguments, _Result], **options: Any) -> Callable[_Arguments, _Result]: ...
@overload
def isolated(**options: Any) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]: ...
@public  # type: ignore[misc]
def isolated(
    function: Callable[..., Any] | None = None,
    *,
    gpus: int | None = None,
    gpu_memory: int | str | None = None,
    memory: int | str | None = None,
    cpus: int | None = None,
    timeout: float | str | timedelta | None = None,
    retries: int = 0,
    start_method: Literal["spawn", "forkserver"] = "spawn",
    out: str | os.PathLike[str] | None = None,
    on_change: Literal["refuse", "rerun", "keep"] = "refuse",
) -> Any:
    """Make each call of a function in a fresh process. Its value or exception comes back, and its memory does not.

    Args:
        function: Any function or method. Left out, `isolated` gives a decorator.
        gpus: GPUs per call. Default: 1, or 0 without a card.
        gpu_memory: Budget per call and GPU: `"6GiB"`, `"50%"`, bytes or `"auto"`. Default: a card to itself.
        memory: Limit on the host memory of a call's process tree.
        cpus: Threads per call. Default: as many as in the caller, divided among calls that run at once.
        timeout: Limit per attempt, in seconds or as in `"2h"`.
        retries: More attempts after a failure.
        start_method: `"forkserver"` forks each call from a process that has done the imports, which is quicker.
        out: A folder that keeps all calls, so that a rerun of the script loads those that are finished.
        on_change: For finished calls in `out` that came from other code: `"refuse"`, `"rerun"` or `"keep"`.

    Raises:
        FoldrunnerError: From a call that ran out of memory or time, was killed, or changed a value of the caller's.

    Example:
        >>> @isolated(gpu_memory="6GiB", out="runs/loop")
        ... def train_fold(fold):
        ...     return fold / 10
        >>> scores = [train_fold(fold) for fold in range(2)]
    """
    given = dict(locals())
    options, policy = take(Options, given), take(Policy, given)
    if out is not None and not (isinstance(out, (str, os.PathLike)) and os.fspath(out)):
        raise ArgumentError(f"out={out!r} must be the path of a folder.")
    folder = None if out is None else os.path.abspath(os.path.expanduser(out))
    decorate = functools.partial(_decorate, options=options, policy=policy, out=folder)
    return decorate if function is None else decorate(function)


def _decorate(function: Any, options: Options, policy: Policy, out: str | None) -> Any:
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(_decorate(function.__func__, options, policy, out))
    if not callable(function):
        raise ArgumentError(
            f"isolated() takes the function itself, and options by name, as in isolated(train, gpu_memory='6GiB'). "
            f"It was given a {type(function).__name__}."
        )
    kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(is_of_kind(function) for is_of_kind in kinds):
        raise ArgumentError("An isolated function must return its result, without async or yield.")
    return Isolated(function._plain_function if isinstance(function, Isolated) else function, options, policy, out)


class Isolated:
    """An isolated function. It is an object, so that it can travel to a call's process as the plain function."""

    def __init__(self, function: Callable[..., Any], options: Options, policy: Policy, out: str | None) -> None:
        functools.update_wrapper(self, function, updated=())
        self._plain_function = function
        self._options, self._policy, self._out = options, policy, out

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if ATTEMPT_VARIABLE in os.environ or "FOLDRUNNER_MEASURING" in os.environ:  # this process is ours already
            return self._plain_function(*arguments, **named)
        from foldrunner.integrations.isolated_calls import make_call  # late, as a call's process has no use for it

        sent = self if self._is_importable() else self._plain_function
        return make_call(self._plain_function, sent, arguments, named, self._options, self._policy, self._out)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"isolated({self._plain_function!r})"

    def _is_importable(self) -> bool:
        """Tells whether it is a module's, so that a process which imports that module has it with its globals."""
        from foldrunner.shipping.digest import is_found_by_name

        home = sys.modules.get(self.__module__)
        is_loading = getattr(getattr(home, "__spec__", None), "_initializing", False)
        return home is not sys.modules["__main__"] and not is_loading and is_found_by_name(self)

    def __reduce__(self) -> str | tuple[Any, ...]:
        from foldrunner.shipping.served import is_packing_a_call

        if self._is_importable():
            return str(vars(self)["__qualname__"])
        if is_packing_a_call():  # its options are then no part of any digest
            return _itself, (self._plain_function,)
        return Isolated, (self._plain_function, self._options, self._policy, self._out)


def _itself(function: Any) -> Any:
    return function
