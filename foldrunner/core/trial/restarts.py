"""Decides, at each save of a checkpoint, whether the trial should go on in a fresh process.

A fresh process frees only what has piled up. So the decision follows the memory that is held at the saves, and neither
torch's idle cache nor a peak that would come again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from foldrunner.core.options.units import format_size
from foldrunner.core.store.records import figure_name, split_figure_name
from foldrunner.core.trial.allocator import CardState


class Level(NamedTuple):
    """One kind of memory at a save."""

    name: str
    held: int
    peak: int  # the high-water mark so far
    limit: int


class Forecast:
    """Tells from the levels at the saves so far whether one kind of memory will last until the next."""

    def __init__(self, first: Level) -> None:
        self._first = self._most_held = first.held
        self._peak = first.peak  # it may date from start-up, so only a later one gives the swing
        self._swing = 0
        self._largest_rise = 0
        self._recent_rises: deque[int] = deque(maxlen=3)

    def runs_out(self, level: Level) -> bool:
        rise = max(0, level.held - self._most_held)
        self._most_held += rise
        self._recent_rises.append(rise)
        self._largest_rise = max(self._largest_rise, rise)
        if level.peak > self._peak:
            self._peak, self._swing = level.peak, max(self._swing, level.peak - self._most_held)
        # One jump, such as a copy of the best model, would come again after a restart.
        growth = self._most_held - self._first - self._largest_rise
        if not rise or growth < 0.03 * level.limit:
            return False
        next_rise = min(max(self._recent_rises), growth)
        return self._most_held + self._swing + 1.5 * next_rise > 0.95 * level.limit


class Outlook:
    def __init__(self, limits: Mapping[str, int]) -> None:
        self._limits = limits
        self._forecasts: dict[str, Forecast] = {}

    def reason_to_restart(
        self, ram: int, peak_ram: int, cards: Sequence[CardState], peaks: Mapping[str, int]
    ) -> str | None:
        """`ram`, `peak_ram` and `cards` are this process's own. `peaks` are the parent's, of the whole tree."""
        reason = None
        for level in (*self._on_cards(cards, peaks), *self._on_host(ram, peak_ram, peaks)):
            if level.name not in self._forecasts:
                self._forecasts[level.name] = Forecast(level)
            elif self._forecasts[level.name].runs_out(level):
                reason = reason or _describe(level)
        return reason

    def _on_host(self, ram: int, peak_ram: int, peaks: Mapping[str, int]) -> Iterator[Level]:
        if "ram" in self._limits:
            peak = max(peak_ram, peaks.get("ram", 0))
            of_other_processes = peak - peak_ram
            yield Level("ram", ram + of_other_processes, peak, self._limits["ram"])

    def _on_cards(self, cards: Sequence[CardState], peaks: Mapping[str, int]) -> Iterator[Level]:
        if "gpu" not in self._limits:
            return
        limit, cap = self._limits["gpu"], self._limits["allocated"]
        for card in cards:
            name = figure_name("allocated", card.number)
            yield Level(name, card.allocated, card.peak_allocated, card.lower_cap or cap)
        by_number = {card.number: card for card in cards}
        for name, peak in peaks.items():
            figure, number = split_figure_name(name)
            if figure == "gpu":
                card = by_number.get(number) or CardState(number, cap)
                # Within the room that the cap leaves, a rise may only be the parent's readings catching up.
                outside_torch = max(peak - card.peak_reserved, card.outside_torch, limit - cap)
                yield Level(name, outside_torch, outside_torch + card.peak_allocated, limit)


def _describe(level: Level) -> str:
    peak, limit = format_size(level.peak), format_size(level.limit)
    if level.name.startswith("allocated"):
        return f"its GPU memory had reached {peak} of the {limit} that torch may use"
    return f"its {'host' if level.name == 'ram' else 'GPU'} memory had reached {peak} of {limit}"
