"""Checks of values and calls, shared by all front ends so that each refuses the same things in the same words.

A check takes the value and its name, and gives it in a plain form or says what is wrong. Messages name an
option as the user would type it: as an argument, a flag or a Hydra key.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from foldrunner.errors import ArgumentError, CallError, FoldrunnerError, suggest

Check = Callable[[Any, str], Any]
# Takes an argument's name, and its value as text or `None`. Gives `None` for an argument that it does not know.
Speller = Callable[[str, str | None], str | None]

_NAME_ALONE = object()
_spellers: list[Speller] = []


def spell(name: str, value: object = _NAME_ALONE, show: Callable[[object], str] = repr) -> str:
    """Names an option as the user would type it: `spell("gpus", 0)` is `gpus=0` or `--gpus 0`."""
    text = None if value is _NAME_ALONE else show(value)
    if _spellers and (spelling := _spellers[-1](name, text)):
        return spelling
    return name if text is None else f"{name}={text}"


@contextlib.contextmanager
def spelled_by(speller: Speller) -> Iterator[None]:
    _spellers.append(speller)
    try:
        yield
    finally:
        _spellers.pop()


def is_instance(value: Any, module: str, name: str) -> bool:
    """Checks a value's class without importing its module: if nobody has, no value is of that class."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def whole_number(value: object, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{spell(name, value)} must be a whole number, {least} or more.")
    return int(value)


def count(value: object, name: str) -> int:
    return whole_number(value, name, least=0)


def choice(value: object, name: str, allowed: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ArgumentError(f"{spell(name, value)} must be one of {', '.join(map(repr, allowed))}.")
    return value


def one_of(*allowed: str) -> Check:
    return lambda value, name: choice(value, name, allowed)


def flag(value: object, name: str) -> bool:
    if value not in (True, False):
        raise ArgumentError(f"{spell(name, value)} must be True or False.")
    return bool(value)


def plain_json(value: Any, where: str) -> Any:
    """Returns the value in Python's own types, if JSON can hold it: parameters are stored and hashed as JSON."""
    if is_instance(value, "numpy", "generic") or is_instance(value, "numpy", "ndarray"):
        value = value.tolist()
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise ArgumentError(f"{where} has the key {key!r}, but keys must be text.")
        return {key: plain_json(item, f"{where}[{key!r}]") for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [plain_json(item, where) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    raise ArgumentError(
        f"{where} is {value!r}, which JSON cannot hold. Pass a name or a number, and build the object in the task."
    )


MAX_TRIALS = 100_000


def limit_trials(configs: int, splits: int) -> None:
    if configs * splits > MAX_TRIALS:
        raise ArgumentError(
            f"{configs:,} configs times {splits:,} splits is over the limit of {MAX_TRIALS:,} trials. "
            "Use a smaller grid, or several runs."
        )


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
