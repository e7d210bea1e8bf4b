"""Compares one inspection with the next to find what holds the memory that grew, and keeps the findings."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import FrameType

from foldrunner.core.options.units import format_size
from foldrunner.core.trial.variables import Place
from foldrunner.memory.inspection.buffers import plain_tensors
from foldrunner.memory.inspection.census import Holding, Walk
from foldrunner.memory.inspection.garbage import Garbage, collect_garbage
from foldrunner.memory.inspection.holders import NO_PLACE, Holder, Inspection, Notes, pile_of_objects, traced_line
from foldrunner.memory.inspection.origins import Tracing
from foldrunner.memory.inspection.strays import LivingTensors, place_of, users_objects
from foldrunner.memory.readings import Finding, MemoryKind
from foldrunner.memory.trigger import FIGURES, FIRST_RISE, Trigger

# Each tracing's depth in frames, and its most seconds. Depth gets from inside a library back to the user's line, and is
# what costs time. So the shallow one comes first, and may wait for slow steps.
_TRACINGS = ((4, 10.0), (16, 2.0), (48, 2.0))
_FEWEST_STRAYS = 8  # fewer may be what one large step has in hand


class Inspector:
    """Notes what every name holds at the first inspection, and compares at later ones.

    If no variable has grown, an inspection searches the libraries, and then collects garbage. Once a holder is known,
    the next few objects are traced to their line.
    """

    def __init__(self, trigger: Trigger, *, is_between_steps: bool) -> None:
        self._trigger = trigger
        self._is_between_steps = is_between_steps
        self._tracing: Tracing | None = None
        self._tracings = 0
        self._lines: dict[Place, str] = {}
        self.start_over()

    def start_over(self) -> None:
        """Forgets the findings, for another series of readings."""
        self.stop_tracing()
        self._notes: Notes | None = None
        self._figures_then: Mapping[str, int] = {}
        self._holders: list[Holder] = []
        self._others: list[Finding] = []
        self._garbage: list[Finding] = []

    @property
    def findings(self) -> list[Finding]:
        """Returns what the latest inspection found: an earlier one may have caught a cache that has filled since."""
        findings = list(self._garbage)
        for holder in self._holders:
            with_line = replace(holder, made_at=self._lines.get(holder.place))
            findings.append(with_line.finding(self._trigger.step, self._most(holder.memory)))
        return findings + self._others

    @property
    def has_traced_enough(self) -> bool:
        if self._tracing is None:
            return False
        now, then = self._trigger.figures, self._trigger.figures_at_last_inspection
        names = [FIGURES[holder.memory] for holder in self._holders]
        rise = max((now.get(name, 0) - then.get(name, 0) for name in names), default=0)
        return rise >= FIRST_RISE / 8 and self._trigger.readings_since_inspection >= 2

    def stop_tracing(self, *, only_if_overdue: bool = False) -> None:
        if self._tracing and (self._tracing.is_overdue or not only_if_overdue):
            self._tracing.stop()
            self._tracing = None

    def inspect(self, frames: Sequence[FrameType], *, may_collect: bool) -> None:
        """Inspects the process. `frames` are the training's, from the outermost in."""
        with contextlib.suppress(Exception), plain_tensors():
            if self._tracing:
                self._find_lines(frames)
            if self._trigger.growing:
                self._compare(self._trigger.growing, frames, may_collect)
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

    def _compare(self, growing: MemoryKind, frames: Sequence[FrameType], may_collect: bool) -> None:
        figures = self._trigger.figures
        inspection = Inspection(frames, self._notes)
        self._others = self._largest(inspection)
        loading = inspection.dataset_being_built()
        if self._is_between_steps and growing == "GPU":
            loading = loading or inspection.model_being_set_up(figures["allocated"])
        if loading:
            self._note("loading", loading, 0, growing)
            self._trigger.rise_needed[growing] *= 4
        elif self._notes is not None:
            self._holders = self._holders_in(inspection)
            if self._is_explained(growing):
                self._trigger.rise_needed[growing] *= 2
            elif self._is_between_steps and inspection.has_a_deeper_graph:
                text = "It went to what one forward pass saves for its backward pass."
                self._holders = []
                self._note("pass", text, self._grown(growing), growing)
            else:
                inspection.include_hidden()
                self._holders = self._holders_in(inspection)
                if not self._is_explained(growing):
                    notes, has_seen_everything = inspection.notes, inspection.has_seen_everything
                    del inspection  # it holds on to garbage
                    garbage = collect_garbage() if may_collect else Garbage()
                    if not self._is_garbage(growing, garbage):
                        self._explain_the_rest(growing, notes, has_seen_everything)
                    self._notes, self._figures_then = notes, {**figures, **garbage.figures}
                    return
                self._trigger.rise_needed[growing] *= 2
        self._notes, self._figures_then = inspection.notes, figures
        self._trigger.can_compare = True

    def _is_garbage(self, growing: MemoryKind, garbage: Garbage) -> bool:
        if garbage.freed[growing] < max(self._grown(growing), FIRST_RISE) / 2:
            return False
        self._holders = []
        self._note_garbage(garbage, growing)
        baseline = self._trigger.baselines[growing]
        baseline.begin_at(garbage.figures.get(FIGURES[growing], baseline.level))
        return True

    def _explain_the_rest(self, growing: MemoryKind, notes: Notes, has_seen_everything: bool) -> None:
        """Tries all living tensors, then the instances of the user's classes. Else Python holds none of the growth."""
        tensors, grown = LivingTensors(growing), self._grown(growing)
        earlier = self._notes.stock if self._notes else None
        notes.stock, objects = tensors.stock, users_objects()
        notes.counts = {name: len(instances) for name, instances in objects.items()}
        if any(holder.memory == growing for holder in self._holders):  # the rest is the heap's waste around it
            self._trigger.rise_needed[growing] *= 2
            return
        if self._notes and earlier is not None:
            self._trigger.rise_needed[growing] *= 2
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
            self._note("heap", text, grown, growing)
        elif has_seen_everything and earlier is not None:
            self._note("native", "No Python object grew with it.", grown, growing)
        else:
            self._note("unheld", "None of your variables grew with it.", grown, growing)

    def after_failure(self, frames: Sequence[FrameType], *, may_collect: bool) -> None:
        """Inspects the frames that the traceback of an out-of-memory error keeps alive."""
        with plain_tensors():
            inspection = Inspection(frames, self._notes)
            self._holders = self._holders_in(inspection) or self._holders
            self._others = [finding for finding in self._others if finding.kind != "largest"] + self._largest(
                inspection
            )
            del inspection
            garbage = collect_garbage() if may_collect else Garbage()
            for kind in FIGURES:
                if garbage.freed[kind] >= FIRST_RISE:
                    self._note_garbage(garbage, kind)

    def find_quick_pile(
        self, frames: Sequence[FrameType], kind: MemoryKind, at_last_step: Mapping[str, int], now: Mapping[str, int]
    ) -> None:
        """Searches, after a failure, for what filled the memory before two inspections could be compared."""
        before, after = at_last_step.get(FIGURES[kind], 0), now.get(FIGURES[kind], 0)
        if self._holders or after - before < FIRST_RISE:
            return
        with plain_tensors():
            inspection = Inspection(frames, None, Walk(is_post_mortem=True))
            is_setting_up = inspection.dataset_being_built() or (kind == "GPU" and inspection.model_being_set_up(after))
            if not is_setting_up and (pile := inspection.pile(kind, before, after - before)):
                self._trigger.figures, self._holders = now, [pile]
                self._others = [finding for finding in self._others if finding.kind == "largest"]

    def _note(self, kind: str, text: str, size: int, memory: MemoryKind) -> None:
        self._others.append(Finding(kind, text, self._trigger.step, size, memory))

    def _note_garbage(self, garbage: Garbage, kind: MemoryKind) -> None:
        self._garbage.append(Finding("garbage", garbage.describe(kind), self._trigger.step, garbage.freed[kind], kind))
        self._trigger.is_off = len(self._garbage) > 1  # the cause is known, and further collections would only hide it

    def _holders_in(self, inspection: Inspection) -> list[Holder]:
        holders = []
        for kind in FIGURES:
            if self._notes is not None and self._grown(kind) >= FIRST_RISE / 4:
                holders += inspection.holders(kind, self._grown(kind))
        if self._is_between_steps:
            return [holder for holder in holders if not holder.may_be_of_one_pass]
        return holders

    def _largest(self, inspection: Inspection) -> list[Finding]:
        findings = []
        for kind in FIGURES:
            findings += inspection.largest(kind, self._trigger.step, self._most(kind))
        return findings

    def _is_explained(self, kind: MemoryKind) -> bool:
        return sum(holder.size for holder in self._holders if holder.memory == kind) >= self._grown(kind) / 2

    def _grown(self, kind: MemoryKind) -> int:
        name = FIGURES[kind]
        return self._trigger.figures.get(name, 0) - self._figures_then.get(name, 0)

    def _most(self, kind: MemoryKind) -> int:
        """Returns the most that the process has held, which no estimate from a sample may pass."""
        return max(self._trigger.highest_inspected[kind], self._trigger.figures.get(FIGURES[kind], 0)) or sys.maxsize
