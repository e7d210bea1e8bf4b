"""Gives commands their flags, and turns the words on a command line into the values that `run_folds` takes.

The flags are made from the declared options, so that the command line cannot drift from `run_folds`.
"""

from __future__ import annotations

import functools
import inspect
import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from foldrunner.core.options.declaring import Option, OptionGroup, declared_in
from foldrunner.core.options.run_options import RERUN_WORDS, Options, Policy, Scope, Splitting
from foldrunner.core.options.selecting import Selecting
from foldrunner.errors import ArgumentError
from foldrunner.slurm.settings import Slurm

_Command = Callable[..., None]
_METAVARS = {int: "N", str: "TEXT", list[str]: "TEXT"}
_SPELT_APART: dict[tuple[str, str | None], str] = {("test", "True"): "--test-marked"}
_EXAMPLES = {
    "run": "--cv 5 -- python train.py --fold {fold}",
    "test": "runs/study --set Oslo=oslo.csv -- python predict.py {dir} {val}",
}
TASK_NAME = re.compile(r"\S+:[^\W\d][\w.]*")
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")  # so that 007 stays text


def flag_of(name: str, option: Option) -> str:
    return option.switch or f"--{name.replace('_', '-')}"


def as_flag(name: str, value: str | None) -> str | None:
    """Spells an option of `run_folds` as its flag, for messages."""
    if (name, value) in _SPELT_APART:
        return _SPELT_APART[name, value]
    option = declared_in(Splitting, Selecting, Options, Policy, Scope, Slurm).get(name)
    if option is None:
        flag = {"out": "--out", "n": "--search", "sampler": "--sampler", "per": "--per", "config": "--config"}.get(name)
        return f"{flag} {value}" if flag and value and name != "out" else flag
    flag = flag_of(name, option)
    return flag if value is None or option.typed is bool else f"{flag} {value}"


def with_flags(*groups: type[OptionGroup], without: Sequence[str] = ()) -> Callable[[_Command], _Command]:
    """Adds a flag for each option of the groups.

    The command receives the options that the user gave in its parameter `given`, which also marks their place in the
    help.
    """
    declared = {name: option for name, option in declared_in(*groups).items() if name not in without}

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


def read_option(name: str, typed: Any) -> Any:
    return _READERS[name](typed) if name in _READERS else typed


def _cv(text: str) -> int | str:
    return int(text) if re.fullmatch(r"-?\d{1,18}", text) else text


def _rerun(text: str) -> str | list[str]:
    return text if text in RERUN_WORDS else [part.strip() for part in text.split(",")]


def _on_oom(steps: list[str]) -> list[dict[str, Any]]:
    return [named_values(_split(step, "--on-oom"), "--on-oom", "batch_size=2") for step in steps]


def _sbatch(items: list[str]) -> dict[str, str | bool]:
    options: dict[str, str | bool] = {}
    for item in items:
        name, equals, value = item.partition("=")
        options[name] = value if equals else True
    return options


def _folds(text: str) -> list[int | str]:
    return [_cv(part.strip()) for part in text.split(",")]


def _track(items: list[str]) -> list[str]:
    names = [name.strip() for item in items for name in item.split(",")]
    return [] if names == ["none"] else names


_READERS: dict[str, Callable[[Any], Any]] = {
    "cv": _cv,
    "rerun": _rerun,
    "on_oom": _on_oom,
    "sbatch": _sbatch,
    "track": _track,
    "only_folds": _folds,
}


def named(items: Sequence[str], option: str, example: str) -> dict[str, str]:
    """Splits `NAME=VALUE` items into a dict."""
    found = {}
    for item in items:
        name, equals, text = item.partition("=")
        if not (name.strip() and equals and text):
            raise ArgumentError(f"{option} {item!r} needs a name and a value, as in {option} {example}")
        if name.strip() in found:
            raise ArgumentError(f"{option} gives {name.strip()!r} twice.")
        found[name.strip()] = text
    return found


def named_values(items: Sequence[str], option: str, example: str) -> dict[str, Any]:
    """Splits `NAME=VALUE` items into a dict, and gives each value its type."""
    return {name: _value(text, option) for name, text in named(items, option, example).items()}


def parse_values(text: str, name: str) -> list[Any]:
    return [_value(part, f"--param {name}") for part in _split(text, f"--param {name}")]


def _split(text: str, option: str) -> list[str]:
    """Splits at commas, other than those inside quotes or brackets."""
    parts, depth, current = [], 0, ""
    for token in re.findall(r'"(?:\\.|[^"\\])*"|.', text + ",", re.DOTALL):
        if token in ("[", "{", "("):
            depth += 1
        elif token in ("]", "}", ")"):
            depth -= 1
        if token == "," and depth == 0:
            parts.append(current.strip())
            current = ""
        else:
            current += token
    if current:
        raise ArgumentError(f"{option}: {text} has a bracket without its partner. Put that value in double quotes.")
    return parts


def _value(text: str, option: str) -> Any:
    """Reads a word as a boolean, `None`, a number or JSON, or else keeps it as text."""
    if not text:
        raise ArgumentError(f'{option} has an empty value. Remove the extra comma, or write "" for empty text.')
    if text.lower() in _WORDS and text not in ("none", "NONE"):  # as in --param norm=none,batch
        return _WORDS[text.lower()]
    if _NUMBER.fullmatch(text) and math.isfinite(float(text)):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    if text[0] in '"[{':
        try:
            return json.loads(text)
        except ValueError:
            pass
    return text


def require_task(words: Sequence[str]) -> None:
    """Refuses a `run` or `test` that names no task and has no `--`, as a script's options would be taken for ours."""
    if len(words) < 2 or words[0] not in _EXAMPLES:
        return
    if not any(word in ("--", "--help") or TASK_NAME.fullmatch(word) for word in words):
        raise ArgumentError(
            "Name the task as MODULE:FUNCTION, or put -- before its command, "
            f"as in: foldrunner {words[0]} {_EXAMPLES[words[0]]}"
        )
