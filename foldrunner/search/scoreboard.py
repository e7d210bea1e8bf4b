"""Takes scores apart into a split's difficulty, a config's standing, and noise.

All configs share their splits, so what a split does to all of them is no noise. Higher is better here.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

Scores = Mapping[str, Mapping[str, float]]  # by config, and then by split; all finite

_FEWEST_FOR_NOISE = 6  # configs
_FEWEST_DEGREES = 3
_WILD = 20  # times the usual variance, as of a config that diverges on some splits
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Noise:
    """How much a config's score differs from split to split, beyond what the split does to all."""

    deviation: float
    degrees_of_freedom: int


class Scoreboard:
    """The standing of a config is its mean, with the difficulty of the splits that it happens to have taken out.

    Example:
        >>> board = Scoreboard({"a": {"r0f0": 0.9, "r0f1": 0.5}, "b": {"r0f0": 0.8}})
        >>> board.standing
        {'a': 0.9, 'b': 0.8}
    """

    def __init__(self, scores: Scores) -> None:
        self._scores = {config: by_split for config, by_split in scores.items() if by_split}
        self._ease = _ease_of_splits(self._scores)
        self.standing = {config: statistics.fmean(self._levelled(config)) for config in self._scores}
        self.best_first = sorted(self.standing, key=lambda config: -self.standing[config])
        sizes = [abs(standing) for standing in self.standing.values()]
        self.rounding = _ROUNDING * statistics.median(sizes or [0])  # a smaller difference is none

    def _levelled(self, config: str) -> list[float]:
        return [score - self._ease[split] for split, score in self._scores[config].items()]

    def noise(self) -> Noise | None:
        """Pooled over the better half, as hopeless configs are often wild or stuck. `None` while little is known."""
        measured = [config for config in self.best_first if len(self._scores[config]) > 1]
        measured = measured[: max(_FEWEST_FOR_NOISE, len(measured) // 2)]
        variances = {config: variance(self._levelled(config)) for config in measured}
        # Configs that all sit at a ceiling do not vary, which does not make the others wild.
        varying = [value for value in variances.values() if value > self.rounding**2]
        if not varying and len(measured) < 3:  # one pair with a constant difference proves nothing
            return None
        limit = _WILD * statistics.median(varying) if varying else math.inf
        squares, degrees, splits = 0.0, 0, set[str]()
        for config, value in variances.items():
            if value <= limit:
                squares += value * (len(self._scores[config]) - 1)
                degrees += len(self._scores[config]) - 1
                splits.update(self._scores[config])
        degrees -= len(splits) - 1
        if degrees < _FEWEST_DEGREES:
            return None
        return Noise(math.sqrt(squares / degrees), degrees)


def variance(values: list[float]) -> float:
    """Of a sample. That of `statistics` is exact, and too slow to take after every trial."""
    mean = statistics.fmean(values)
    return sum((value - mean) * (value - mean) for value in values) / (len(values) - 1)


def _ease_of_splits(scores: Scores) -> dict[str, float]:
    """Against the split that most configs have, and paired, since later splits see only the better configs."""
    counts = Counter(split for by_split in scores.values() for split in by_split)
    if not counts:
        return {}
    base = max(sorted(counts), key=counts.__getitem__)
    ease = {}
    for split in counts:
        both = [by_split for by_split in scores.values() if split in by_split and base in by_split]
        ease[split] = statistics.median([by_split[split] - by_split[base] for by_split in both] or [0.0])
    return ease
