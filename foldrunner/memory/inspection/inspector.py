"""Compares one inspection with the next to find what holds the memory that grew, and keeps the findings."""

from __future__ import annotations

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import FrameType

from foldrunner.core.options.units import format_size
from foldrunner.core.trial.variables import Place
from foldrunner.memory.inspection.buffers import plain_tensors
from foldrunner.memory.inspection.census import Holding, Walk
from foldrunner.memory.inspection.garbage import Garbage, collect_garbage
from foldrunner.memory.inspection.holders import NO_PLACE, Holder, Inspection, Notes, pile_of_objects
from foldrunner.memory.inspection.origins import Tracing, bytes_by_line
from foldrunner.memory.inspection.strays import LivingTensors, users_objects
from foldrunner.memory.readings import Finding, MemoryKind
from foldrunner.memory.trigger import FIGURES, FIRST_RISE, Trigger

_MOST_TRACINGS = 3
_RISE_TO_TRACE = FIRST_RISE // 8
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
        self._traced: MemoryKind = "host"
        self._tally: Counter[str | None] | None = None  # of the bytes that were alive at the last visit, by line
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
        findings, line = [], self._lines.get(NO_PLACE)
        for holder in self._holders:
            with_line = replace(holder, made_at=self._lines.get(holder.place))
            findings.append(with_line.finding(self._most(holder.memory)))
        made_at = f" What is kept is made at {line}." if line else ""
        return [replace(one, text=one.text + made_at) for one in self._garbage] + findings + self._others

    @property
    def has_traced_enough(self) -> bool:
        if self._tracing is None or self._trigger.readings_since_inspection < 2:
            return False
        name = FIGURES[self._traced]
        rise = self._trigger.figures.get(name, 0) - self._trigger.figures_at_last_inspection.get(name, 0)
        return rise >= _RISE_TO_TRACE

    def stop_tracing(self, *, only_if_overdue: bool = False) -> None:
        if self._tracing and (time.monotonic() > self._tracing.ends or not only_if_overdue):
            self._tracing.stop()
            self._tracing = None

    def inspect(self, frames: Sequence[FrameType], *, may_collect: bool) -> None:
        """Inspects the process. `frames` are the training's, from the outermost in."""
        growing = self._trigger.growing
        with contextlib.suppress(Exception), plain_tensors():
            if self._tracing and not self._find_lines(frames) and (self._holders or not growing):
                return
        self.stop_tracing()
        if growing:
            with contextlib.suppress(Exception), plain_tensors():
                self._compare(growing, frames, may_collect)
            self._traced = growing
            self._trigger.suspect = growing if self._holders else None
        places = [holder.place for holder in self._holders] or [NO_PLACE for _ in self._garbage]
        if any(place not in self._lines for place in places) and self._tracings < _MOST_TRACINGS:
            self._tracing, self._tally = Tracing(), None
            self._tracings += 1

    def _find_lines(self, frames: Sequence[FrameType]) -> bool:
        """Notes where the holders' newest parts were made, and returns whether the tracing has served its purpose.

        No walk reaches garbage, or what a graph has saved. For those, all that is alive is added up by line at two
        visits, so that what a step has in hand cancels out.
        """
        unreached = [] if self._holders else [NO_PLACE]
        for holder in self._holders:
            if line := holder.traced_line(frames):
                self._lines[holder.place] = line
            if holder.is_graph or not line:
                unreached.append(holder.place)
        if not unreached:
            return True
        earlier, self._tally = self._tally, LivingTensors(self._traced).bytes_by_line()
        if self._traced == "host":
            self._tally += bytes_by_line()
        del self._tally[None]
        if earlier is None:
            return False
        for line, size in (self._tally - earlier).most_common(1):
            if line and size >= _RISE_TO_TRACE / 8:
                self._lines[unreached[0]] = line
        return True

    def _compare(self, growing: MemoryKind, frames: Sequence[FrameType], may_collect: bool) -> None:
        if self._holders and self._grown(growing) < FIRST_RISE / 4:  # it may have stopped, as a cache does
            self._holders = [holder for holder in self._holders if holder.has_gained_items(frames)]
            self._trigger.rise_needed[growing] = FIRST_RISE
            return
        figures = self._trigger.figures
        inspection = Inspection(frames, self._notes)
        self._others = self._largest(inspection)
        loading = inspection.dataset_being_built()
        if self._is_between_steps:
            loading = loading or inspection.model_being_set_up(growing, figures[FIGURES[growing]])
        if loading:
            self._note("loading", loading, growing)
            self._trigger.rise_needed[growing] *= 4
        elif self._notes is not None and self._finds_the_cause(inspection, growing):
            self._trigger.rise_needed[growing] *= 2
        elif self._notes is not None:
            notes, has_seen_everything = inspection.notes, inspection.has_seen_everything
            del inspection  # it holds on to garbage
            garbage = collect_garbage() if may_collect else Garbage()
            if not self._is_garbage(growing, garbage):
                self._explain_the_rest(growing, notes, has_seen_everything)
            self._notes, self._figures_then = notes, {**figures, **garbage.figures}
            return
        self._notes, self._figures_then = inspection.notes, figures
        self._trigger.can_compare = True

    def _finds_the_cause(self, inspection: Inspection, growing: MemoryKind) -> bool:
        """Tries the variables, a profiler, the containers that no variable leads to, and then a single pass."""
        had_a_holder = bool(self._holders)
        self._holders = self._holders_in(inspection)
        if self._is_explained(growing):
            return True
        # This is weak evidence: a graph is also deeper if the inspection only came later in another pass.
        may_be_one_pass = self._is_between_steps and inspection.has_a_deeper_graph
        if not may_be_one_pass and (profiler := inspection.profiler_at_work()):
            self._holders = []
            self._note("profiler", profiler, growing)
            return True
        inspection.include_hidden()
        self._holders = self._holders_in(inspection)
        if may_be_one_pass and not had_a_holder:
            self._holders = [holder for holder in self._holders if holder.is_of_several_passes]
        if self._is_explained(growing):
            return True
        if may_be_one_pass:
            self._holders = []
            self._note("pass", "It went to what one forward pass saves for its backward pass.", growing)
        return may_be_one_pass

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
                self._holders.append(Holder(NO_PLACE, growing, min(added, grown), Holding(host=added, gpu=added)))
                return
            for name, instances in objects.items():
                added = len(instances) - self._notes.counts.get(name, 0)
                if added >= _FEWEST_STRAYS and (pile := pile_of_objects(instances, added, growing, grown)):
                    self._holders.append(pile)
                    return
        if growing == "host" and self._notes and notes.idle_heap - self._notes.idle_heap >= grown / 2:
            text = f"The heap keeps {format_size(min(notes.idle_heap, self._most(growing)))} that has been freed."
            self._note("heap", text, growing)
        elif has_seen_everything and earlier is not None:
            self._note("native", "No Python object grew with it.", growing)
        else:
            self._note("unheld", "None of your variables grew with it.", growing)

    def after_failure(self, frames: Sequence[FrameType], *, may_collect: bool) -> None:
        """Inspects the frames that the traceback of an out-of-memory error keeps alive."""
        with plain_tensors():
            inspection = Inspection(frames, self._notes)
            piles = [holder for holder in self._holders_in(inspection) if not holder.may_be_of_one_pass]
            self._holders = piles or self._holders
            self._others = [finding for finding in self._others if finding.kind != "largest"]
            self._others += self._largest(inspection)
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
        if after - before < FIRST_RISE:
            return
        with plain_tensors():
            inspection = Inspection(frames, None, Walk(is_post_mortem=True))
            largest = [finding for finding in self._others if finding.kind == "largest"]
            if loading := inspection.dataset_being_built() or inspection.model_being_set_up(kind, after):
                self._others = largest
                self._note("loading", loading, kind)
            elif not self._holders and (pile := inspection.pile(kind, before, after - before)):
                self._trigger.figures, self._holders, self._others = now, [pile], largest

    def _note(self, kind: str, text: str, memory: MemoryKind) -> None:
        self._others.append(Finding(kind, text, self._grown(memory), memory))

    def _note_garbage(self, garbage: Garbage, kind: MemoryKind) -> None:
        self._garbage.append(Finding("garbage", garbage.describe(kind), garbage.freed[kind], kind))
        if len(self._garbage) > 1:  # the cause is known, and further collections would only hide it
            self._trigger.rise_needed = dict.fromkeys(FIGURES, sys.maxsize)

    def _holders_in(self, inspection: Inspection) -> list[Holder]:
        holders = []
        for kind in FIGURES:
            if self._grown(kind) >= FIRST_RISE / 4:
                holders += inspection.holders(kind, self._grown(kind))
        if self._is_between_steps:
            return [holder for holder in holders if not holder.may_be_of_one_pass]
        return holders

    def _largest(self, inspection: Inspection) -> list[Finding]:
        return [one for kind in FIGURES for one in inspection.largest(kind, self._most(kind))]

    def _is_explained(self, kind: MemoryKind) -> bool:
        return sum(holder.size for holder in self._holders if holder.memory == kind) >= self._grown(kind) / 2

    def _grown(self, kind: MemoryKind) -> int:
        name = FIGURES[kind]
        return self._trigger.figures.get(name, 0) - self._figures_then.get(name, 0)

    def _most(self, kind: MemoryKind) -> int:
        """Returns the most that the process has held, which no estimate from a sample may pass."""
        return max(self._trigger.highest_inspected[kind], self._trigger.figures.get(FIGURES[kind], 0)) or sys.maxsize
