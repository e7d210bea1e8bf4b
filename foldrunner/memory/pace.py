"""Quick steps cannot pay for a reading each. While memory keeps to its recent range, ever fewer of them are read."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Mapping

from foldrunner.core.options.units import MIB
from foldrunner.memory.readings import LONGEST_PAUSE

_SHORTEST_PAUSE = 0.025
_NOTABLE_MOVE = 2 * MIB
_MOVES_REMEMBERED = 8
_QUICK_SECONDS_AFTER_A_LOOK = 2.0
_STEPS_ALWAYS_READ = 32
_RISE_PER_READING = 16 * MIB


class Pace:
    def __init__(self) -> None:
        self.pause = _SHORTEST_PAUSE  # in seconds, until the next reading
        self._moves: deque[Mapping[str, int]] = deque(maxlen=_MOVES_REMEMBERED)
        self._calm_since = 0.0

    def stay_quick(self, now: float) -> None:
        """After a look: what it has collected or freed is used first, so that growth seems to pause."""
        self._calm_since = now + _QUICK_SECONDS_AFTER_A_LOOK

    @property
    def is_slowest(self) -> bool:
        return self.pause >= LONGEST_PAUSE

    def follow(self, figures: Mapping[str, int], now: float) -> None:
        """It goes by how long the calm has lasted: a burst of readings within a moment shows none."""
        if any(self._has_left_its_range(name, value) for name, value in figures.items()):
            self._moves.append(figures)  # these alone, or a slow rise would carry the range along
            self._calm_since = max(self._calm_since, now)
        self.pause = min(max((now - self._calm_since) / 2, _SHORTEST_PAUSE), LONGEST_PAUSE)

    def _has_left_its_range(self, name: str, value: int) -> bool:
        recent = [figures.get(name, 0) for figures in self._moves] or [0]
        return not min(recent) - _NOTABLE_MOVE < value < max(recent) + _NOTABLE_MOVE


class StepPace:
    """Spaces readings by steps while GPU memory rises, as a card can fill within the shortest pause."""

    def __init__(self) -> None:
        self._count = 0
        self._highest = 0

    def next_count(self, count: int, allocated: int) -> int:
        """Takes the reading at step `count`, and returns the step by which the next is due."""
        steps, rise = count - self._count, allocated - self._highest
        self._count, self._highest = count, max(self._highest, allocated)
        if count < _STEPS_ALWAYS_READ:
            return count + 1
        return count + max(1, steps * _RISE_PER_READING // rise) if rise > 0 else sys.maxsize
