"""Finds what holds memory, once it is seen to grow.

A look walks the task's variables and holds up its training, so looks are few, and wait for a floor that keeps rising.
"""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import FrameType

from foldrunner.options.units import MIB, format_size, plural
from foldrunner.store.timeline import Finding, MemoryKind
from foldrunner.worker.leaks.census import Census, Holding, Place, take_census
from foldrunner.worker.leaks.garbage import Garbage, collector_paused
from foldrunner.worker.ranks import own_rank

MOST_LOOKS = 6
_FIGURES: dict[MemoryKind, str] = {"GPU": "allocated", "host": "ram"}
_FIRST_RISE = 32 * MIB
_RISES_BEFORE_A_LOOK = 3
_MOST_HOLDERS = 2


class Floor:
    """Follows the lowest reading of each stretch of reports. Stretches lengthen, so that they outlast a sawtooth."""

    def __init__(self) -> None:
        self.rises = 0
        self.base: int | None = None
        self.level = 0
        self._readings = 0
        self._stretch_ends = 2  # the first report comes before the optimizer's state and the like exist
        self._low = sys.maxsize

    def add(self, value: int) -> bool:
        """Whether the floor has just risen."""
        self._readings += 1
        if self._readings > 1 and value < self._low:
            self._low = value
        if self._readings < self._stretch_ends:
            return False
        low, self._low = self._low, sys.maxsize
        self._stretch_ends += 1 + self._readings // 16
        if self.base is None or low < self.base + (self.level - self.base) // 4:
            self.begin_at(low)
        elif low >= self.level + MIB:
            self.level = low
            self.rises += 1
            return True
        return False

    def begin_at(self, value: int) -> None:
        self.base, self.level, self.rises = value, value, 0


class Inspector:
    """The first look notes what every variable holds. Later ones compare, and collect garbage if that finds nothing."""

    def __init__(self) -> None:
        self.looks = 0
        self._floors = {kind: Floor() for kind in _FIGURES}
        self._rise_needed = dict.fromkeys(_FIGURES, _FIRST_RISE)
        self._census: Census | None = None
        self._figures_then: Mapping[str, int] = {}
        self._figures: Mapping[str, int] = {}
        self._reports_since = 0
        self._step = 0.0
        self._collections = 0
        self._is_settled = not own_rank().is_first  # only the first rank's findings are kept

    def observe(self, step: float, figures: Mapping[str, int]) -> list[Finding]:
        """Called inside every `report()`, with the `by_step` figures of a timeline that this process can read."""
        self._step, self._figures = step, figures
        self._reports_since += 1
        if self._is_settled or self.looks == MOST_LOOKS:
            return []
        growing = []
        for kind, name in _FIGURES.items():
            if name in figures:
                has_risen = self._floors[kind].add(figures[name])
                if has_risen and self._is_worth_a_look(kind):
                    growing.append(kind)
        if growing:
            self.looks += 1
            with contextlib.suppress(Exception), collector_paused() as collect:  # a look is never worth the training
                return self._look(growing[0], _outermost_first(sys._getframe(1)), collect)
        return []

    def after_failure(self, error: BaseException) -> list[Finding]:
        """Called when the task has raised an out-of-memory error, while its frames are still alive."""
        findings: list[Finding] = []
        with contextlib.suppress(Exception), collector_paused() as collect:
            census = take_census([frame for frame, _ in traceback.walk_tb(error.__traceback__)])
            garbage = collect()
            for kind in _FIGURES:
                if garbage.freed[kind] >= _FIRST_RISE:
                    findings.append(Finding("garbage", garbage.describe(kind), self._step, garbage.freed[kind], kind))
                if not self._is_settled:
                    findings += self._holders(kind, census)
                findings += self._largest(kind, census)
        return findings

    def _is_worth_a_look(self, kind: MemoryKind) -> bool:
        floor = self._floors[kind]
        base = floor.base or 0
        return floor.rises >= _RISES_BEFORE_A_LOOK and floor.level - base >= max(self._rise_needed[kind], base // 50)

    def _look(self, growing: MemoryKind, frames: list[FrameType], collect: Callable[[], Garbage]) -> list[Finding]:
        census, figures = take_census(frames), self._figures
        found = {kind: self._holders(kind, census) for kind in _FIGURES}
        if self._census is not None and sum(finding.size for finding in found[growing]) < self._grown(growing) / 2:
            garbage = collect()
            figures = {**figures, **garbage.figures}
            for kind in _FIGURES:
                if garbage.freed[kind] >= max(self._grown(kind), _FIRST_RISE) / 2:
                    found[kind] = [Finding("garbage", garbage.describe(kind), self._step, garbage.freed[kind], kind)]
        findings = [finding for kind in _FIGURES for finding in found[kind]]
        kinds = {finding.kind for finding in findings}
        # Garbage may be left over from start-up. Only finding it a second time shows that it keeps coming.
        if "garbage" in kinds:
            self._collections += 1
        self._is_settled = "graph" in kinds or self._collections > 1
        if self._census is not None and "garbage" not in kinds:
            self._rise_needed[growing] *= 3
        self._census, self._figures_then, self._reports_since = census, figures, 0
        for kind, name in _FIGURES.items():
            if name in figures:
                self._floors[kind].begin_at(figures[name])
        return findings

    def _grown(self, kind: MemoryKind) -> int:
        name = _FIGURES[kind]
        return self._figures.get(name, 0) - self._figures_then.get(name, 0)

    def _holders(self, kind: MemoryKind, census: Census) -> list[Finding]:
        grown = self._grown(kind)
        if self._census is None or grown < _FIRST_RISE / 4:
            return []
        changes = {place: now - self._census[place] for place, now in census.items() if place in self._census}
        sizes = {place: change.size(kind) for place, change in changes.items()}
        holders = list(_innermost(sizes, grown / 5))[:_MOST_HOLDERS]
        nodes = {place: change.nodes for place, change in changes.items()}
        findings = []
        for place in _innermost(nodes, max(self._reports_since // 4, _RISES_BEFORE_A_LOOK)):
            # What a graph has saved cannot be read without running hooks, so it is whatever nothing else explains.
            size = grown - sum(sizes[other] for other in holders if other != place)
            if nodes[place] >= self._census[place].nodes / 5 and size >= grown / 3:
                findings.append(Finding("graph", _graph_sentence(place, census[place]), self._step, size, kind))
                holders = [other for other in holders if other != place]
                break
        for place in holders:
            text = f"It is held by {place}, which had reached {_contents(census[place], kind)}."
            findings.append(Finding("holder", text, self._step, sizes[place], kind))
        return findings

    def _largest(self, kind: MemoryKind, census: Census) -> list[Finding]:
        sizes = {place: holding.size(kind) for place, holding in census.items()}
        largest = next(_innermost(sizes, _FIRST_RISE), None)
        if largest is None:
            return []
        text = f"The largest variable was {largest}, with {_contents(census[largest], kind)}."
        return [Finding("largest", text, self._step, sizes[largest], kind)]


def _outermost_first(innermost: FrameType) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)][::-1]


def _innermost(amounts: Mapping[Place, int], least: float) -> Iterator[Place]:
    """The largest first, each as the deepest name that accounts for most of it: `self.history`, not `self`."""
    large = {place: amount for place, amount in amounts.items() if amount >= least}
    variables = [place for place in large if len(place.path) == 1]
    for variable in sorted(variables, key=lambda place: -large[place]):
        inside = [place for place in large if place.is_within(variable) and large[place] >= 0.6 * large[variable]]
        yield max(inside, key=lambda place: len(place.path))


def _contents(holding: Holding, kind: MemoryKind) -> str:
    return format_size(holding.size(kind)) + (f" in {plural(holding.items, 'item')}" if holding.items else "")


def _graph_sentence(place: Place, holding: Holding) -> str:
    what = (
        "tensors that are still attached to their graphs" if holding.items else "a tensor still attached to its graph"
    )
    return f"It is held by {place}: {what}, by then {plural(holding.nodes, 'operation')} long."
