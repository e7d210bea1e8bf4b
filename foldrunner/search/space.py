"""Defines `Search`, checks its space of parameters, and draws configs from the space at random."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from foldrunner.core.options.checks import choice, plain_json, public, whole_number
from foldrunner.core.run.configs import is_axis, make_config
from foldrunner.core.store.records import Config
from foldrunner.errors import ArgumentError

_PATIENCE = 2000  # draws in a row without a new config, after which a space counts as used up


@dataclass(frozen=True)
class Choice:
    """Chooses one of some values. A fixed parameter has just one."""

    values: Sequence[Any]

    @property
    def size(self) -> float:
        return len(self.values)

    def at(self, share: float) -> Any:
        return self.values[int(share * len(self.values))]


@dataclass(frozen=True)
class Drawn:
    """Draws from a frozen distribution of SciPy."""

    distribution: Any

    @property
    def size(self) -> float:
        """Counts the values that it can give at most."""
        low, high = self.distribution.support()
        is_whole = getattr(getattr(self.distribution, "dist", None), "name", None) == "randint"
        return float(high - low + 1) if is_whole else math.inf

    def at(self, share: float) -> Any:
        value = float(self.distribution.ppf(share))
        if hasattr(self.distribution, "pmf"):
            return int(value) if value.is_integer() else value
        return self.rounded(value)

    def rounded(self, value: float) -> float:
        """Rounds to four digits, or more in a narrow range, so that tables read well and ids hold across machines."""
        lower, upper = self.distribution.ppf([0.25, 0.75])
        size = min(abs(value), upper - lower)
        if not size > 0:
            return value
        low, high = self.distribution.support()
        return float(min(max(round(value, 3 - math.floor(math.log10(size))), low), high))


Space = dict[str, Choice | Drawn]


class Search:
    """Draws `n` configs from a space, for `run_folds(params=...)`.

    Args:
        space: By parameter: a list, range or array to choose from, a frozen SciPy distribution to draw from, or
            any other value, which is fixed.
        n: How many configs. No two are the same, so a small space gives fewer.
        sampler: `"random"`, or `"tpe"`, which learns from the results so far and needs the extra `optuna`.

    Example:
        >>> Search({"lr": loguniform(1e-5, 1e-2), "depth": [3, 4, 5], "epochs": 50}, n=40)
    """

    @public
    def __init__(self, space: Mapping[str, Any], n: int, *, sampler: Literal["random", "tpe"] = "random") -> None:
        if not isinstance(space, Mapping) or not all(isinstance(name, str) for name in space):
            raise ArgumentError(f"Search takes a mapping of names to values, as in {{'depth': [3, 4]}}, not {space!r}.")
        self.space = dict(space)
        self.n = whole_number(n, "n")
        self.sampler = choice(sampler, "sampler", ("random", "tpe"))
        space_of(self)

    def __repr__(self) -> str:
        return f"Search({self.space!r}, n={self.n}, sampler={self.sampler!r})"


def space_of(search: Search) -> Space:
    space = {name: _dimension(f"space[{name!r}]", value) for name, value in search.space.items()}
    if not any(is_axis(value) or isinstance(space[name], Drawn) for name, value in search.space.items()):
        raise ArgumentError(
            f"The space of this search has nothing to vary: {search.space!r}. A tuple is one fixed value. "
            "Give a list to choose from, or a distribution such as scipy.stats.uniform(0, 0.5)."
        )
    return space


def _dimension(where: str, value: Any) -> Choice | Drawn:
    if is_axis(value):
        try:
            count = len(value)
        except OverflowError:
            raise ArgumentError(f"{where} is a range that is too long to choose from.") from None
        if count == 0:
            raise ArgumentError(f"{where} is empty, so there is nothing to try. For a fixed list, write [[]].")
        return Choice(value if isinstance(value, range) else [plain_json(item, where) for item in value])
    if not type(value).__module__.startswith("scipy.") and not hasattr(value, "ppf"):
        return Choice([plain_json(value, where)])
    if not hasattr(value, "ppf"):
        raise ArgumentError(f"{where} is no frozen distribution of one number, such as scipy.stats.norm(0, 1).")
    if hasattr(value, "freeze"):
        if not (hasattr(value, "xk") or type(value).__name__ == "rv_histogram"):  # these are whole as they are
            raise ArgumentError(f"{where} is a kind of distribution. Call it with its arguments: {value.name}(...).")
        value = value.freeze()
    with np.errstate(all="ignore"):
        median = np.asarray(value.ppf(0.5))
    if median.ndim or not np.isfinite(median):
        raise ArgumentError(
            f"{where} cannot be drawn from, as its arguments do not give one number. "
            "uniform takes a start and a width, and loguniform two bounds above 0, the lower first."
        )
    return Drawn(value)


def size_of(space: Space) -> float:
    return math.prod(one.size for one in space.values())


def draws(space: Space, seed: int) -> Iterator[Config]:
    """Yields distinct configs. A value depends only on the seed, the draw's number and the parameter's name."""
    size = size_of(space)
    seen: set[str] = set()
    number = repeats = 0
    while len(seen) < size and repeats < _PATIENCE:
        params = {}
        for name, dimension in space.items():
            share = np.random.default_rng([seed, number, zlib.crc32(ascii(name).encode())]).random()
            params[name] = dimension.at(share)
        config = make_config(params)
        number, repeats = number + 1, repeats + 1
        if config.id not in seen:
            seen.add(config.id)
            repeats = 0
            yield config
