"""Declares each option once, as a field of a dataclass, from which the command line, Hydra and joblib read it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ParamSpec, TypeVar

from foldrunner.core.options.checks import Check
from foldrunner.errors import ArgumentError, CallError, FoldrunnerError, suggest

_Group = TypeVar("_Group", bound="OptionGroup")


@dataclass(frozen=True)
class Option:
    """What a front end needs to offer an option.

    Attributes:
        check: `None` if only the data can tell.
        typed: What the command line reads: `str`, `int`, `bool`, or `list[str]` for one that can be repeated.
        switch: A flag that sets a `bool` to the opposite of its default, in place of `--name/--no-name`.
    """

    default: Any
    check: Check | None
    help: str
    typed: Any
    switch: str | None


def option(default: Any, check: Check | None, help: str, typed: Any = str, switch: str | None = None) -> Any:
    return field(default=default, metadata={"option": Option(default, check, help, typed, switch)})


@dataclass(frozen=True)
class OptionGroup:
    """A set of options, checked as it is made. `None` passes only where the default is `None` or empty."""

    def __post_init__(self) -> None:
        for name, declared in declared_in(type(self)).items():
            value = getattr(self, name)
            if value is None and declared.default in (None, ()):
                value = declared.default
            elif declared.check:
                value = declared.check(value, name)
            object.__setattr__(self, name, value)


def declared_in(*groups: type[OptionGroup]) -> dict[str, Option]:
    return {item.name: item.metadata["option"] for group in groups for item in fields(group)}


def take(group: type[_Group], given: dict[str, Any]) -> _Group:
    """Removes the group's options from `given`, and makes the group of them."""
    return group(**{name: given.pop(name) for name in declared_in(group) if name in given})


def refuse_unknown(given: Mapping[str, Any], known: Mapping[str, Any], prefix: str = "") -> None:
    unknown = given.keys() - known.keys()
    if unknown:
        name = min(unknown)
        raise ArgumentError(f"There is no option {prefix + name!r}. {suggest_option(name, known)}")


# What other tools call them. By spelling alone, n_folds would lead to n_jobs.
_OTHER_NAMES = {
    **dict.fromkeys(("k", "kfold", "folds", "n_folds", "nfolds", "num_folds", "n_splits"), "cv"),
    **dict.fromkeys(("output", "output_dir", "out_dir", "dir"), "out"),
    "random_state": "seed",
    "grid": "params",
}


def suggest_option(name: str, known: Mapping[str, Any]) -> str:
    if name in _OTHER_NAMES and _OTHER_NAMES[name] in known:
        name = _OTHER_NAMES[name]
    return suggest(name, known, most=len(known))


_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Class = TypeVar("_Class", bound=type)


def public(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Marks a function as public: a misspelt argument raises `CallError`, and our errors lose their inner frames."""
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
    """Applies `public` to an `__init__` that is generated, as a dataclass's is."""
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
