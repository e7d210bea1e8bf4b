"""Declares each option once, as a field of a dataclass, from which the command line, Hydra and joblib read it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from foldrunner.core.options.checks import Check, suggest_option
from foldrunner.errors import ArgumentError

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
