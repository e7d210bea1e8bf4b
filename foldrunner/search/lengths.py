"""Foresees the last step of a config that has not finished a split, or says that it cannot.

A search over epochs or batch size gives curves of different lengths. A long schedule is behind a short one at the same
step, and may still win.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

Params = Mapping[str, Any]


def foreseen_last_step(params: Params, finished: Sequence[tuple[Params, float]]) -> float | None:
    """`finished` has other configs' parameters, each with its last step."""
    groups = {name: _last_steps_by_value(name, finished) for name in params}
    if _are_alike([last for _, last in finished]):
        # A parameter that all of them share may yet be the one that decides.
        is_untried = any(len(groups[name]) == 1 and repr(params[name]) not in groups[name] for name in params)
        return None if is_untried else max(last for _, last in finished)
    foreseen = []
    for name, by_value in groups.items():
        decides = len(by_value) < len(finished) and all(map(_are_alike, by_value.values()))
        if decides:
            foreseen += by_value.get(repr(params[name]), [math.nan])
    return max(foreseen) if foreseen and _are_alike(foreseen) else None


def _last_steps_by_value(name: str, finished: Sequence[tuple[Params, float]]) -> dict[str, list[float]]:
    by_value: dict[str, list[float]] = {}
    for params, last in finished:
        by_value.setdefault(repr(params.get(name)), []).append(last)
    return by_value


def _are_alike(steps: list[float]) -> bool:
    return all(math.isclose(step, steps[0], rel_tol=0.1) for step in steps)
