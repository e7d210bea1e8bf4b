"""Expands `params`, a grid or a list of mappings, into configs.

A config's id is a hash of its values, so that a resume finds its trials however the grid has grown or been reordered.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from foldrunner.core.options.checks import MAX_TRIALS, plain_json, spell
from foldrunner.core.store.records import Config
from foldrunner.errors import ArgumentError


def is_axis(value: Any) -> bool:
    """Says whether a parameter's value lists values to try. A tuple is one fixed value."""
    return isinstance(value, (list, range)) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _axes(params: Mapping[Any, Any]) -> dict[Any, Any]:
    axes = {name: value if is_axis(value) else [value] for name, value in params.items()}
    for name, values in axes.items():
        if hasattr(params[name], "ppf"):
            raise ArgumentError(
                f"{spell('params')}[{name!r}] is a distribution, which a grid cannot hold. Pass Search({{...}}, n=20)."
            )
        if len(values) == 0:
            raise ArgumentError(
                f"{spell('params')}[{name!r}] is an empty list, so there is nothing to try. "
                "For a fixed list, write [[]]."
            )
    return axes


def count_configs(params: Any) -> int:
    """Counts the configs without expanding the grid."""
    if params is None:
        return 1
    if isinstance(params, Mapping):
        try:
            return math.prod(map(len, _axes(params).values()))
        except OverflowError:  # a range too long for len()
            return MAX_TRIALS + 1
    if isinstance(params, (str, bytes)) or not hasattr(params, "__len__") or not len(params):
        raise ArgumentError(f"{spell('params')} must be a mapping or a list of one or more mappings, not {params!r}.")
    return len(params)


def make_configs(params: Any) -> list[Config]:
    given: Sequence[Any] = params
    if params is None or isinstance(params, Mapping):
        axes = _axes(params or {})
        given = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    configs: dict[str, Config] = {}
    for one in given:
        if not isinstance(one, Mapping):
            raise ArgumentError(f"Each item of {spell('params')} must be a mapping of names to values, not {one!r}.")
        config = make_config(one)
        if config.id in configs:
            raise ArgumentError(
                f"{spell('params')} has the same config twice: {config.describe() or '{}'}. Remove one."
            )
        configs[config.id] = config
    return list(configs.values())


def make_config(params: Mapping[str, Any]) -> Config:
    plain = plain_json(params, spell("params"))
    digest = hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()
    return Config(f"c{digest[:11]}", plain)  # the letter keeps spreadsheets from reading it as a number
