"""Decides when to look for what holds memory, and keeps what the looks have found.

A look walks the task's objects and holds up its training, so looks are few, and wait for a floor that keeps rising.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import FrameType

from foldrunner.core.options.units import MIB, format_size
from foldrunner.core.trial.variables import Place
from foldrunner.memory.inspection.buffers import plain_tensors
from foldrunner.memory.inspection.census import Holding, Walk
from foldrunner.memory.inspection.garbage import Garbage, collector_paused
from foldrunner.memory.inspection.look import NO_PLACE, Holder, Look, Notes, pile_of_objects, traced_line
from foldrunner.memory.inspection.origins import Tracing
from foldrunner.memory.inspection.strays import LivingTensors, place_of, users_objects
from foldrunner.memory.timeline import Finding, MemoryKind

FREE_LOOKS = 10  # after these, each further one waits until there have been half as many readings again
# Each tracing's depth in frames, and its most seconds. Depth gets from inside a library back to the user's line, and is
# what costs time. So the shallow one comes first, and may wait for slow steps.
_TRACINGS = ((4, 10.0), (16, 2.0), (48, 2.0))
_FIGURES: dict[MemoryKind, str] = {"GPU": "allocated", "host": "ram"}
_FIRST_RISE = 32 * MIB
_RISES_BEFORE_THE_FIRST_LOOK = 3
_RISES_BETWEEN_LOOKS = 2
_FEWEST_STRAYS = 8  # fewer may be what one large step has in hand


class Floor:
    """Follows the lowest reading of each stretch of readings. Stretches lengthen, so that they outlast a sawtooth."""

    def __init__(self) -> None:
        self.rises = 0
        self.base: int | None = None
        self.level = 0
        self._readings = 0
        self._stretch_ends = 2  # the first step comes before the optimizer's state and the like exist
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
    """The first look notes what every name holds, and later ones compare.

    If no variable has grown, a look collects garbage, and then searches the libraries. Once a holder is known, the
    next few objects are traced to their line.
    """

    def __init__(self, *, is_between_steps: bool = False) -> None:
        self.looks = 0
        self._is_between_steps = is_between_steps
        self._readings = self._readings_then = 0
        self._figures: Mapping[str, int] = {}
        self._figures_at_last_look: Mapping[str, int] = {}
        self._step = 0.0
        self._tracing: Tracing | None = None
        self._tracings = 0
        self._lines: dict[Place, str] = {}
        self._highest_looked_at = dict.fromkeys(_FIGURES, 0)
        self.start_over()

    def start_over(self) -> None:
        """For another series of readings. It gets a look only above those that have had one."""
        self.stop_tracing()
        self._floors = {kind: Floor() for kind in _FIGURES}
        self._rise_needed = dict.fromkeys(_FIGURES, _FIRST_RISE)
        self._least = {kind: level and level + _FIRST_RISE for kind, level in self._highest_looked_at.items()}
        self._notes: Notes | None = None
        self._figures_then: Mapping[str, int] = {}
        self._growing: MemoryKind | None = None
        self._holders: list[Holder] = []
        self._others: list[Finding] = []
        self._garbage: list[Finding] = []

    @property
    def findings(self) -> list[Finding]:
        """The latest look's: an earlier one may have caught a cache that has filled since."""
        findings = list(self._garbage)
        for holder in self._holders:
            with_line = replace(holder, made_at=self._lines.get(holder.place))
            findings.append(with_line.finding(self._step, self._most(holder.memory)))
        return findings + self._others

    def wants_a_look(self, step: float, figures: Mapping[str, int]) -> bool:
        self._step, self._figures, self._growing = step, figures, None
        self._readings += 1
        for kind, name in _FIGURES.items():
            has_risen = name in figures and self._floors[kind].add(figures[name])
            if has_risen and self._growing is None and self._is_worth_a_look(kind):
                self._growing = kind
        return self._growing is not None or self._has_traced_enough()

    def _is_worth_a_look(self, kind: MemoryKind) -> bool:
        floor, base = self._floors[kind], self._floors[kind].base or 0
        if floor.rises < (_RISES_BETWEEN_LOOKS if self._notes else _RISES_BEFORE_THE_FIRST_LOOK):
            return False
        if self.looks >= FREE_LOOKS and self._readings < 1.5 * self._readings_then:
            return False
        if len(self._garbage) > 1:  # it is known, and further collections would only hide it
            return False
        return floor.level >= self._least[kind] and floor.level - base >= max(self._rise_needed[kind], base // 50)

    def _has_traced_enough(self) -> bool:
        if self._tracing is None:
            return False
        figures = [_FIGURES[holder.memory] for holder in self._holders]
        rises = [self._figures.get(name, 0) - self._figures_at_last_look.get(name, 0) for name in figures]
        return max(rises, default=0) >= _FIRST_RISE / 8 and self._readings >= self._readings_then + 2

    def stop_tracing(self, *, only_if_overdue: bool = False) -> None:
        if self._tracing and (self._tracing.is_overdue or not only_if_overdue):
            self._tracing.stop()
            self._tracing = None

    def look(self, frames: Sequence[FrameType]) -> None:
        """Once `wants_a_look` has said so. `frames` are the training's, from the outermost in."""
        self.looks += 1
        self._readings_then, self._figures_at_last_look = self._readings, self._figures
        # A look is never worth the training.
        with contextlib.suppress(Exception), collector_paused() as collect, plain_tensors():
            if self._tracing:
                self._find_lines(frames)
            if self._growing:
                self._compare(self._growing, frames, collect)
        self.stop_tracing()
        lacks_a_line = any(holder.place not in self._lines for holder in self._holders)
        if lacks_a_line and self._tracings < len(_TRACINGS):
            self._tracing = Tracing(*_TRACINGS[self._tracings])
            self._tracings += 1

    def _find_lines(self, frames: Sequence[FrameType]) -> None:
        for holder in self._holders:
            if line := traced_line(holder, frames):
                self._lines[holder.place] = line
        self.stop_tracing()

    def _compare(self, growing: MemoryKind, frames: Sequence[FrameType], collect: Callable[[], Garbage]) -> None:
        figures = self._figures
        for kind, name in _FIGURES.items():
            if name in figures:
                self._floors[kind].begin_at(figures[name])
                self._highest_looked_at[kind] = max(self._highest_looked_at[kind], figures[name])
        look = Look(frames, self._notes)
        self._others = self._largest(look)
        loading = look.dataset_being_built()
        if self._is_between_steps and growing == "GPU":
            loading = loading or look.model_being_set_up(figures["allocated"])
        if loading:
            self._others.append(Finding("loading", loading, self._step, 0, growing))
            self._rise_needed[growing] *= 4
        elif self._notes is not None:
            self._holders = self._holders_in(look)
            if self._is_explained(growing):
                self._rise_needed[growing] *= 2
            elif self._is_between_steps and look.has_a_deeper_graph:
                text = "It went to what one forward pass saves for its backward pass."
                self._holders = []
                self._others.append(Finding("pass", text, self._step, self._grown(growing), growing))
            else:
                look.include_hidden()
                self._holders = self._holders_in(look)
                if not self._is_explained(growing):
                    notes, has_seen_everything = look.notes, look.has_seen_everything
                    del look  # it holds on to garbage
                    garbage = collect()
                    if not self._is_garbage(growing, garbage):
                        self._explain_the_rest(growing, notes, has_seen_everything)
                    self._notes, self._figures_then = notes, {**figures, **garbage.figures}
                    return
                self._rise_needed[growing] *= 2
        self._notes, self._figures_then = look.notes, figures

    def _is_garbage(self, growing: MemoryKind, garbage: Garbage) -> bool:
        if garbage.freed[growing] < max(self._grown(growing), _FIRST_RISE) / 2:
            return False
        self._holders = []
        self._garbage.append(self._as_finding(garbage, growing))
        self._floors[growing].begin_at(garbage.figures.get(_FIGURES[growing], self._floors[growing].level))
        return True

    def _explain_the_rest(self, growing: MemoryKind, notes: Notes, has_seen_everything: bool) -> None:
        """By the living tensors and objects of the user's, wherever they are. Else Python holds none of it."""
        tensors, grown = LivingTensors(growing), self._grown(growing)
        earlier = self._notes.stock if self._notes else None
        notes.stock, objects = tensors.stock, users_objects()
        notes.counts = {name: len(instances) for name, instances in objects.items()}
        if any(holder.memory == growing for holder in self._holders):  # the rest is the heap's waste around it
            self._rise_needed[growing] *= 2
            return
        if self._notes and earlier is not None:
            self._rise_needed[growing] *= 2
            added = sum(tensors.stock.values()) - sum(earlier.values())
            if added >= grown / 2 and len(tensors.stock) - len(earlier) < _FEWEST_STRAYS:
                has_seen_everything = False
            elif added >= grown / 2:
                place = place_of(tensors.typical_new_one(earlier), {}) or NO_PLACE
                holding = Holding(host=added, gpu=added)
                self._holders.append(Holder(place, growing, min(added, grown), holding))
                return
            for name, instances in objects.items():
                added = len(instances) - self._notes.counts.get(name, 0)
                if added >= _FEWEST_STRAYS and (pile := pile_of_objects(instances, added, growing, grown)):
                    self._holders.append(pile)
                    return
        if growing == "host" and self._notes and notes.idle_heap - self._notes.idle_heap >= grown / 2:
            text = f"The heap keeps {format_size(min(notes.idle_heap, self._most(growing)))} that has been freed."
            self._others.append(Finding("heap", text, self._step, grown, growing))
        elif has_seen_everything and earlier is not None:
            self._others.append(Finding("native", "No Python object grew with it.", self._step, grown, growing))
        else:
            self._others.append(Finding("unheld", "None of your variables grew with it.", self._step, grown, growing))

    def after_failure(self, frames: Sequence[FrameType], figures: Mapping[str, int]) -> None:
        """The task has raised an out-of-memory error, whose traceback keeps these frames alive."""
        self._figures = {**self._figures, **figures}
        with contextlib.suppress(Exception), collector_paused() as collect, plain_tensors():
            look = Look(frames, self._notes)
            self._holders = self._holders_in(look) or self._holders
            self._others = [finding for finding in self._others if finding.kind != "largest"] + self._largest(look)
            del look
            garbage = collect()
            for kind in _FIGURES:
                if garbage.freed[kind] >= _FIRST_RISE:
                    self._garbage.append(self._as_finding(garbage, kind))
        self.stop_tracing()

    def find_quick_pile(
        self, frames: Sequence[FrameType], kind: MemoryKind, at_last_step: Mapping[str, int], now: Mapping[str, int]
    ) -> None:
        """Looks for a pile that filled the memory before two looks could be compared. The task has failed."""
        before, after = at_last_step.get(_FIGURES[kind], 0), now.get(_FIGURES[kind], 0)
        if self._holders or after - before < _FIRST_RISE:
            return
        with contextlib.suppress(Exception), collector_paused(), plain_tensors():
            look = Look(frames, None, Walk(is_post_mortem=True))
            is_setting_up = look.dataset_being_built() or (kind == "GPU" and look.model_being_set_up(after))
            if not is_setting_up and (pile := look.pile(kind, before, after - before)):
                self._figures, self._holders = now, [pile]
                self._others = [finding for finding in self._others if finding.kind == "largest"]

    def _as_finding(self, garbage: Garbage, kind: MemoryKind) -> Finding:
        return Finding("garbage", garbage.describe(kind), self._step, garbage.freed[kind], kind)

    def _holders_in(self, look: Look) -> list[Holder]:
        holders = []
        for kind in _FIGURES:
            if self._notes is not None and self._grown(kind) >= _FIRST_RISE / 4:
                holders += look.holders(kind, self._grown(kind))
        if self._is_between_steps:
            return [holder for holder in holders if not holder.may_be_of_one_pass]
        return holders

    def _largest(self, look: Look) -> list[Finding]:
        return [finding for kind in _FIGURES for finding in look.largest(kind, self._step, self._most(kind))]

    def _is_explained(self, kind: MemoryKind) -> bool:
        return sum(holder.size for holder in self._holders if holder.memory == kind) >= self._grown(kind) / 2

    def _grown(self, kind: MemoryKind) -> int:
        name = _FIGURES[kind]
        return self._figures.get(name, 0) - self._figures_then.get(name, 0)

    def _most(self, kind: MemoryKind) -> int:
        return max(self._highest_looked_at[kind], self._figures.get(_FIGURES[kind], 0)) or sys.maxsize
