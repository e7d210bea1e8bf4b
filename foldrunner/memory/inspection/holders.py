"""Inspects the task's variables and measures the memory that each holds.

Comparing two inspections shows which variable grew: the holder, which is then described in a sentence.
"""

from __future__ import annotations

import gc
import itertools
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from foldrunner.core.options import MIB
from foldrunner.core.options.checks import is_instance
from foldrunner.core.options.units import format_size, plural
from foldrunner.core.trial import variables
from foldrunner.core.trial.variables import Place
from foldrunner.memory.inspection import origins, strays
from foldrunner.memory.inspection.census import Census, Holding, Walk
from foldrunner.memory.inspection.garbage import idle_heap_bytes
from foldrunner.memory.readings import Finding, MemoryKind

_MOST_HOLDERS = 2
_MOST_HIDDEN = 30
_FEWEST_PASSES = 2  # a graph that is merely deep uses each weight once
_FEWEST_OF_A_PILE = 8
_MOST_OF_IT = 0.6
_LARGE = 32 * MIB
NO_PLACE = Place(None, "", ())
_SETTING_UP = {  # by method: its class, and what it does
    "__init__": ("torch.nn", "Module", "building its model"),
    "_apply": ("torch.nn", "Module", "moving its model to the card"),
    "step": ("torch.optim", "Optimizer", "making its optimizer's state"),
}


@dataclass
class Notes:
    """Keeps what one inspection leaves for the next. It refers to none of the task's objects."""

    census: Census
    lengths: dict[int, int] = field(default_factory=dict)  # of containers that no variable leads to, by id
    idle_heap: int = 0
    knows_libraries: bool = False
    stock: strays.Stock | None = None  # taken only when nothing else has explained the growth
    counts: dict[str, int] = field(default_factory=dict)  # of the instances of the user's classes, likewise


@dataclass(frozen=True)
class Holder:
    """Names a variable that grew, with what it holds and where that is made."""

    place: Place
    memory: MemoryKind
    size: int  # of the growth
    holding: Holding
    is_graph: bool = False
    others: int = 0  # places of the same name in the same variable, as when each layer has a list
    added_to_at: str | None = None
    made_at: str | None = None

    @property
    def is_of_several_passes(self) -> bool:
        return self.holding.passes >= _FEWEST_PASSES

    @property
    def may_be_of_one_pass(self) -> bool:
        """Returns whether a single forward pass could look like this growth.

        In one pass, `x` is a layer's output and then a larger one, and a list of skip connections gains a few items.
        """
        if 0 < self.holding.items < _FEWEST_OF_A_PILE and self.holding.nodes and not self.is_of_several_passes:
            return True
        is_local = bool(self.place.function) and not any(step.startswith(".") for step in self.place.path)
        is_tensor = issubclass(self.holding.identity[0], getattr(sys.modules.get("torch"), "Tensor", ()))
        return is_local and is_tensor and not self.is_graph

    def traced_line(self, frames: Sequence[FrameType]) -> str | None:
        """Returns the line that made what the holder has kept since the tracing began."""
        for value in self._find_again(frames):
            if line := Walk().line_that_fills(value):
                return line
        return None

    def has_gained_items(self, frames: Sequence[FrameType]) -> bool:
        return sum(map(variables.length_of, self._find_again(frames))) > self.holding.items

    def _find_again(self, frames: Sequence[FrameType]) -> list[Any]:
        """Finds the holder's object by its name, or else by its id, since no inspection keeps a reference."""
        place, (kind, identity) = self.place, self.holding.identity
        variable = place._replace(path=place.path[:1])
        values = [value for named, value in variables.variables_of(_with_other_threads(frames)) if named == variable]
        for step in place.path[1:]:
            values = [part for value in values for name, part in variables.named_parts(value) if name == step]
        if values or kind is object:
            return values
        if place == NO_PLACE:
            return [strays.instances_of(kind)]
        return [value for value in strays.instances_of(kind) if id(value) == identity]

    def finding(self, most: int) -> Finding:
        """Describes the holder. `most` is all that the process holds, which no estimate from a sample may pass."""
        holding, kind, size = self.holding, "holder", self.size
        text = f"It is held by {self.place}"
        if holding.alias and holding.alias.path[:1] != self.place.path:
            text += f" (also {holding.alias})"
        if self.others:
            text += f", and {self.others} more like it"
        if self.place == NO_PLACE and holding.identity[0] is not object:
            objects = f"`{holding.identity[0].__name__}` objects that no variable leads to"
            kind, text = "registered", f"It is in {objects}, by then {_contents(holding, self.memory, most)}."
        elif self.place == NO_PLACE:
            kind, text = "stray", f"It is in {self.place}, by then {_contents(holding, self.memory, most)}."
        elif self.is_graph:
            kind = "graph"
            what = "tensors still attached to their graphs" if holding.items else "a tensor still attached to its graph"
            length = plural(round(holding.nodes), "operation")
            text += f": {what}, by then {'over ' if holding.is_cut else ''}{length} long."
        else:
            text += f", which had reached {_contents(holding, self.memory, most)}"
            if holding.identity[0] is itertools.cycle:
                kind = "cycle"
            if holding.viewed < holding.stored / 4:
                kind = "views"
            if holding.most_items and holding.items:
                kind, size = "bounded", holding.size(self.memory) * holding.most_items // holding.items
                text += f" of at most {holding.most_items:,}"
            text += "."
        if self.made_at:
            text += f" What is kept is made at {self.made_at}."
        if self.added_to_at not in (None, self.made_at):
            text += f" It is added to at {self.added_to_at}."
        if "".join(self.place.path).startswith("matplotlib._pylab_helpers"):
            kind = "figures"
        return Finding(kind, text, size, self.memory)


class Inspection:
    def __init__(self, frames: Sequence[FrameType], earlier: Notes | None, walk: Walk | None = None) -> None:
        """Measures what every variable holds. `frames` are the training's, from the outermost in."""
        idle_heap = idle_heap_bytes()  # before the inspection itself uses any
        self._frames, self._earlier, self._walk = frames, earlier, walk or Walk()
        self._lists = strays.all_lists()
        lengths = {id(one): len(one) for one in self._lists}
        self._lists = [one for one in self._lists if earlier and len(one) > earlier.lengths.get(id(one), len(one))]
        everywhere = _with_other_threads(frames)
        # An object keeps its first name, and any other says more than `self`.
        census = self._walk.measure(
            sorted(variables.users_variables(everywhere), key=lambda one: one[0].path == ("self",))
        )
        # A user knows a library's objects by the one that was called, as a trainer's loops by the trainer.
        called = variables.called_by_the_user(frames)
        census |= self._walk.measure(variables.libraries_locals(called))
        census |= self._walk.measure(variables.libraries_locals([frame for frame in everywhere if frame not in called]))
        self.notes = Notes(census, lengths, idle_heap)
        self._changes: Census = {}
        if earlier:
            is_cut = any(holding.is_cut for holding in census.values())
            for place, holding in census.items():
                self._changes[place] = holding.since(earlier.census.get(place, Holding()), is_cut=is_cut)

    @property
    def has_seen_everything(self) -> bool:
        return self._walk.is_complete and self._earlier is not None and self._earlier.knows_libraries

    def include_hidden(self) -> None:
        """Adds what has grown where no variable leads."""
        assert self._earlier is not None
        before = self._earlier.lengths
        # A list that is being filled may have empty slots, which only the collector's view of it skips.
        unnamed = self._unnamed_place()
        containers = {id(one): (unnamed, gc.get_referents(one)) for one in self._lists}
        for place, value in strays.libraries_containers():
            self.notes.lengths[id(value)] = variables.length_of(value)
            containers[id(value)] = (place, value)
        self.notes.knows_libraries = True
        seen = {id(one) for one in self._lists if self._walk.has_seen(one)}
        grown = []
        for key, (place, value) in containers.items():
            length = variables.length_of(value)
            added = length - before.get(key, 0 if self._earlier.knows_libraries else length)
            if added > 0 and key not in seen:
                grown.append((not place.path, -added / length, place, value, key))
        for _, share, place, value, key in sorted(grown, key=lambda one: one[:2])[:_MOST_HIDDEN]:
            holding = self._walk.measure([(place, value)]).get(place)
            known = self.notes.census.get(place)
            if holding and (known is None or _weight(holding) > _weight(known)):
                change = Holding(items=round(-share * holding.items))
                change.add(holding, -share)
                holding.identity = (type(value), key)
                self.notes.census[place], self._changes[place] = holding, change

    def _unnamed_place(self) -> Place:
        for frame in reversed(self._frames):
            code = frame.f_code
            if variables.is_users(code.co_filename) and not code.co_name.endswith(("comp>", "genexpr>", "forward")):
                return Place(code.co_name, f"{code.co_filename}:{frame.f_lineno}", ())
        return Place("a library", "", ())

    def holders(self, kind: MemoryKind, grown: int) -> list[Holder]:
        """Returns the variables that grew most since the earlier inspection. Their sizes add up to `grown` at most."""
        sizes = {place: change.size(kind) for place, change in self._changes.items()}
        holders, left = [], grown
        for variable, place, others in self._innermost(sizes, grown / 5)[:_MOST_HOLDERS]:
            if self._has_piled_up(place) and left >= grown / 5:
                holders.append(self._holder(place, kind, min(sizes[variable], left), others))
                left -= holders[-1].size
        nodes = {place: round(change.nodes) for place, change in self._changes.items()}
        for variable, place, others in self._innermost(nodes, 3):
            # What a graph has saved cannot be read without running hooks, so it is whatever nothing else explains.
            unrelated = [holder for holder in holders if holder.place != place]
            size = grown - sum(holder.size for holder in unrelated)
            change, now = self._changes[place], self.notes.census[place]
            is_of_several_passes = max(self._changes[variable].passes, change.items) >= _FEWEST_PASSES
            if is_of_several_passes and change.nodes >= now.nodes / 10 and size >= grown / 3:
                return [self._holder(place, kind, size, others, is_graph=True), *unrelated]
        return holders

    def pile(self, kind: MemoryKind, before: int, grown: int) -> Holder | None:
        """Finds, with no earlier inspection, a variable that took much of what has `grown` since `before`."""
        sizes = {place: holding.size(kind) for place, holding in self.notes.census.items()}
        for _, place, others in self._innermost(sizes, grown / 4):
            holding = self.notes.census[place]
            if place.function == "forward" or not variables.is_users(place.file):  # it lasts for one step
                continue
            is_graph = holding.passes >= _FEWEST_OF_A_PILE
            is_collection = (
                issubclass(holding.identity[0], list | deque | dict) and holding.buffers >= _FEWEST_OF_A_PILE
            )
            # A collection may have held all that there was before, as one of cached cases does.
            if is_graph or (is_collection and not holding.nodes and sizes[place] - before >= grown / 4):
                return self._holder(place, kind, min(sizes[place], grown), others, is_graph=is_graph)
        return None

    def _has_piled_up(self, place: Place) -> bool:
        """Returns false for what a step uses in passing, which the earlier inspection may just have missed."""
        if self._changes[place].items > 1:
            return True
        is_a_librarys_local = place.function and len(place.path) == 1 and not variables.is_users(place.file)
        return self._earlier is not None and place in self._earlier.census and not is_a_librarys_local

    @property
    def has_a_deeper_graph(self) -> bool:
        """Returns whether graphs have grown, as in a forward pass. Nodes change names, so all names count together."""
        assert self._earlier is not None
        now, before = (
            sum(holding.nodes for place, holding in notes.census.items() if len(place.path) == 1)
            for notes in (self.notes, self._earlier)
        )
        return now >= before + 2

    def _holder(self, place: Place, kind: MemoryKind, size: int, others: int, *, is_graph: bool = False) -> Holder:
        line = origins.line_that_adds_to(place, self._frames)
        return Holder(place, kind, size, self.notes.census[place], is_graph, others, line)

    def _innermost(self, amounts: Mapping[Place, int], least: float) -> list[tuple[Place, Place, int]]:
        """Returns the variables with the most, each with its deepest name for that and the number of others like it."""
        parts = defaultdict(list)
        for place, amount in amounts.items():
            if amount > 0:
                parts[place._replace(path=place.path[:-1]) if len(place.path) > 1 else None].append(place)
        found = []
        for variable in sorted(parts[None], key=amounts.__getitem__, reverse=True):
            if amounts[variable] >= least:
                found.append((variable, *self._descend(variable, parts, amounts.__getitem__)))
        return found

    def _descend(
        self, variable: Place, parts: Mapping[Any, list[Place]], amount: Callable[[Place], int]
    ) -> tuple[Place, int]:
        """Goes from `self` to `self.history`, and no further than a container that gains items."""
        place = last_with_most = variable
        while place in parts and self._changes.get(place, Holding()).items <= 0:
            part = max(parts[place], key=amount)
            is_chain = len(place.path) > 1 and part.path[-1] == place.path[-1] and part.path[-1].startswith(".")
            if is_chain or sum(map(amount, parts[place])) < _MOST_OF_IT * amount(place):
                break
            place = part
            if amount(place) >= _MOST_OF_IT * amount(variable):
                last_with_most = place
        if place == last_with_most:
            return place, 0
        alike = [last_with_most]
        for one in alike:  # grows as it goes
            alike += parts.get(one, [])
        alike = [one for one in alike if one.path[-1] == place.path[-1] and one != place]
        change = self._changes.get(place, Holding())
        if alike and place.path[-1].startswith(".") and (change.items > 0 or change.nodes > 0):
            return place, len(alike)
        return last_with_most, 0

    def largest(self, kind: MemoryKind, most: int) -> list[Finding]:
        census = self.notes.census
        sizes = {place: holding.size(kind) for place, holding in census.items()}
        for variable, place, _ in self._innermost(sizes, _LARGE)[:1]:
            if sizes[place] < _MOST_OF_IT * sizes[variable]:
                place = variable
            text = f"The largest variable was {place}, with {_contents(census[place], kind, most)}."
            return [Finding("largest", text, sizes[place], kind)]
        return []

    def profiler_at_work(self) -> str | None:
        """Says so if one of torch's profilers is recording. Its events are native, so no walk finds them."""
        if not getattr(sys.modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False):
            return None
        for place, holding in sorted(self.notes.census.items(), key=lambda one: len(one[0].path)):
            if holding.identity[0].__name__ == "profile":
                return f"It is in the events of a torch profiler that is still recording: {place}."
        return "It is in the events of a torch profiler that is still recording."

    def dataset_being_built(self) -> str | None:
        """Says so if a dataset is being built. What grows meanwhile is loaded data, and stops by itself."""
        for position, frame in enumerate(self._frames):
            if frame.f_code.co_name != "__init__":
                continue
            for place, value in variables.locals_of([frame]):
                if place.path == ("self",) and is_instance(value, "torch.utils.data", "Dataset") and position:
                    caller = self._frames[position - 1]
                    line = f"{variables.short_path(caller.f_code.co_filename)}:{caller.f_lineno}"
                    return f"It was still loading data into the {type(value).__name__} that {line} makes."
        return None

    def model_being_set_up(self, memory: MemoryKind, held: int) -> str | None:
        """Says so if much of the memory that is `held` is in a model or an optimizer that is still being set up."""
        for frame in self._frames:
            if frame.f_code.co_name not in _SETTING_UP:
                continue
            module, kind, activity = _SETTING_UP[frame.f_code.co_name]
            own = list(variables.locals_of([frame]))
            if any(place.path == ("self",) and is_instance(value, module, kind) for place, value in own):
                census = Walk().measure(own)
                size = sum(holding.size(memory) for place, holding in census.items() if len(place.path) == 1)
                return f"It was still {activity}." if size >= held / 3 else None  # gradients are in no walk
        return None


def pile_of_objects(objects: Sequence[Any], added: int, kind: MemoryKind, grown: int) -> Holder | None:
    """Returns these instances of one class as a holder, if the `added` ones account for the growth."""
    walk, half = Walk(), len(objects) // 2
    walk.measure([(NO_PLACE, objects[:half])])  # so that what they all share does not count
    each = walk.measure([(NO_PLACE, objects[half:])])[NO_PLACE].size(kind) / (len(objects) - half)
    if each * added < grown / 2:
        return None
    size = each * len(objects)
    holding = Holding(host=size, gpu=size, items=len(objects), identity=(type(objects[0]), 0))
    return Holder(NO_PLACE, kind, min(round(each * added), grown), holding)


def _with_other_threads(known: Sequence[FrameType]) -> list[FrameType]:
    frames, by_thread = list(known), sys._current_frames()
    del by_thread[threading.get_ident()]  # a frame that refers to itself would keep all that was inspected alive
    for innermost in by_thread.values():
        stack = variables.outermost_first(innermost)
        if stack[0] not in known:
            frames += stack
    return frames


def _weight(holding: Holding) -> float:
    return holding.host + holding.gpu + holding.nodes * 1024


def _contents(holding: Holding, kind: MemoryKind, most: int) -> str:
    size = format_size(min(holding.size(kind), most))
    return f"{size} in {plural(holding.items, 'item')}" if holding.items else size
