"""Gives a command a flag for each declared option, so that the command line cannot drift from `run_folds`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from foldrunner.cli.arguments import read_option
from foldrunner.core.options.declaring import Option, OptionGroup, declared_in
from foldrunner.core.options.run_options import Options, Policy, Scope, Splitting
from foldrunner.core.options.selecting import Selecting
from foldrunner.slurm.settings import Slurm

_Command = Callable[..., None]
_METAVARS = {int: "N", str: "TEXT", list[str]: "TEXT"}
_SPELT_APART: dict[tuple[str, str | None], str] = {("test", "True"): "--test-marked", ("prune", "True"): "--prune both"}


def flag_of(name: str, option: Option) -> str:
    return option.switch or f"--{name.replace('_', '-')}"


def as_flag(name: str, value: str | None) -> str | None:
    if (name, value) in _SPELT_APART:
        return _SPELT_APART[name, value]
    option = declared_in(Splitting, Selecting, Options, Policy, Scope, Slurm).get(name)
    if option is None:
        flag = {"out": "--out", "n": "--search", "sampler": "--sampler"}.get(name)
        return f"{flag} {value}" if flag and value and name != "out" else flag
    flag = flag_of(name, option)
    return flag if value is None or option.typed is bool else f"{flag} {value}"


def with_flags(*groups: type[OptionGroup]) -> Callable[[_Command], _Command]:
    """The command gets those that were given in its parameter `given`, which also marks their place in the help."""
    declared = declared_in(*groups)

    def decorate(command: _Command) -> _Command:
        @functools.wraps(command)
        def read(**values: Any) -> None:
            given = {}
            for name, option in declared.items():
                typed = values.pop(name)
                if typed is None or typed == []:  # the flag was left out
                    continue
                given[name] = (not option.default) if option.switch else read_option(name, typed)
            command(given=given, **values)

        parameters: list[inspect.Parameter] = []
        for parameter in inspect.signature(command, eval_str=True).parameters.values():
            if parameter.name == "given":
                parameters += [_parameter(name, option) for name, option in declared.items()]
            else:
                parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
        # Typer makes its flags from the signature.
        read.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return read

    return decorate


def _parameter(name: str, option: Option) -> inspect.Parameter:
    flag, text = flag_of(name, option), option.help
    if name in declared_in(Slurm):
        text = f"SLURM: {text[0].lower()}{text[1:]}"
    if option.typed is bool and not option.switch:
        text += f" Default: {'on' if option.default else 'off'}."
        flag += f"/--no-{flag[2:]}"
    elif option.default not in (None, ()) and option.default is not False and not option.switch:
        text += f" Default: {option.default}."
    annotation: Any = Annotated[
        option.typed | None, typer.Option(flag, help=text, metavar=_METAVARS.get(option.typed), show_default=False)
    ]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
