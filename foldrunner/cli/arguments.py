"""From words on a command line to the values that `run_folds` takes."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from foldrunner.core.options.run_options import RERUN_WORDS
from foldrunner.errors import ArgumentError

TASK_NAME = re.compile(r"\S+:[^\W\d][\w.]*")
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")  # so that 007 stays text


def read_option(name: str, typed: Any) -> Any:
    return _READERS[name](typed) if name in _READERS else typed


def _cv(text: str) -> int | str:
    return int(text) if re.fullmatch(r"-?\d{1,18}", text) else text


def _rerun(text: str) -> str | list[str]:
    return text if text in RERUN_WORDS else [part.strip() for part in text.split(",")]


def _ladder(steps: list[str]) -> list[dict[str, Any]]:
    ladder = [named(_split(step, "--on-oom"), "--on-oom", "batch_size=2") for step in steps]
    return [{name: _value(text, "--on-oom") for name, text in step.items()} for step in ladder]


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
    "on_oom": _ladder,
    "sbatch": _sbatch,
    "track": _track,
    "only_folds": _folds,
}


def named(items: Sequence[str], option: str, example: str) -> dict[str, str]:
    found = {}
    for item in items:
        name, equals, text = item.partition("=")
        if not (name.strip() and equals and text):
            raise ArgumentError(f"{option} {item!r} needs a name and a value, as in {option} {example}")
        if name.strip() in found:
            raise ArgumentError(f"{option} gives {name.strip()!r} twice.")
        found[name.strip()] = text
    return found


def parse_values(text: str, name: str) -> list[Any]:
    return [_value(part, f"--param {name}") for part in _split(text, f"--param {name}")]


def _split(text: str, option: str) -> list[str]:
    """At commas, other than those inside quotes or brackets."""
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
    """Of the words after `run`. Without `--`, a script's own options would be taken for ours."""
    if words and not any(word in ("--", "--help") or TASK_NAME.fullmatch(word) for word in words):
        raise ArgumentError(
            "Name the task as MODULE:FUNCTION, or put -- before its command, "
            "as in: foldrunner run --cv 5 -- python train.py --fold {fold}"
        )
