"""From `--param`, `--search` and `--sampler` to a grid or a `Search`."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from foldrunner.cli.arguments import named, parse_values
from foldrunner.errors import ArgumentError
from foldrunner.search.search import Search

_BOUND = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"(log:)?\s*({_BOUND})\s*\.\.\s*({_BOUND})")
_MEANT_AS_RANGE = re.compile(r"log:.*|[-+.\d][-+.\deE]*\.\.[-+.\deE]*")


def read_params(axes: Sequence[str], count: int | None, sampler: Any) -> dict[str, Any] | Search:
    texts = named(axes, "--param", "lr=1e-3,1e-4")
    if count is None:
        if sampler is not None:
            raise ArgumentError("--sampler needs --search, with the number of configs.")
        return {name: parse_values(text, name) for name, text in texts.items()}
    if not texts:
        raise ArgumentError("--search needs something to vary, as in --param lr=log:1e-5..1e-2")
    space = {name: _dimension(name, text.strip()) for name, text in texts.items()}
    return Search(space, count, sampler=sampler or "random")


def _dimension(name: str, text: str) -> Any:
    found = _RANGE.fullmatch(text)
    if found is None:
        if any(_MEANT_AS_RANGE.fullmatch(part.strip()) for part in text.split(",")):
            raise ArgumentError(
                f"--param {name}={text} is not one range, as 0..0.5, 3..5 and log:1e-5..1e-2 are. "
                "If it is text, put it in double quotes."
            )
        return parse_values(text, name)
    is_log, low, high = bool(found[1]), float(found[2]), float(found[3])
    if not (low < high and math.isfinite(high - low)) or (is_log and low <= 0):
        raise ArgumentError(f"--param {name}={text} needs the lower bound first{', and above 0' if is_log else ''}.")
    if not is_log and all(bound.lstrip("+-").isdigit() for bound in (found[2], found[3])):
        return range(int(found[2]), int(found[3]) + 1)
    from scipy import stats

    return stats.loguniform(low, high) if is_log else stats.uniform(low, high - low)
