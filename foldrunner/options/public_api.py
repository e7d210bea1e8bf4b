"""Where a user's call enters: a mistake comes back as one message, without foldrunner's frames."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from foldrunner.errors import CallError, FoldrunnerError
from foldrunner.options.declaring import suggest_option

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Class = TypeVar("_Class", bound=type)


def public(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    signature, title = inspect.signature(function), function.__qualname__.removesuffix(".__init__")

    @functools.wraps(function)
    def entry(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        try:
            _check_call(title, signature, arguments, named)
            return function(*arguments, **named)
        except FoldrunnerError as error:
            error.__traceback__ = None
            if sys.version_info < (3, 11):  # there, a bare raise brings the frames back
                raise error
            raise

    return entry


def public_init(kind: _Class) -> _Class:
    """For a class whose `__init__` is generated, as a dataclass's is."""
    kind.__init__ = public(kind.__init__)  # type: ignore[misc]
    return kind


def _check_call(title: str, signature: inspect.Signature, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
    known = {name: parameter for name, parameter in signature.parameters.items() if name != "self"}
    takes_any_name = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
    unknown = named.keys() - known.keys()
    if unknown and not takes_any_name:
        name = min(unknown)
        raise CallError(f"{title}() has no argument {name!r}. {suggest_option(name, known)}")
    try:
        signature.bind(*arguments, **named)
    except TypeError as error:
        usage = []
        for name, parameter in known.items():
            if parameter.kind is not parameter.KEYWORD_ONLY:
                usage.append(name)
            elif parameter.default is parameter.empty:
                usage.append(f"{name}=...")
        rest = ", with any other argument by name" if len(usage) < len(known) else ""
        raise CallError(f"{title}(): {error}. Call it as {title}({', '.join(usage)}){rest}.") from None
