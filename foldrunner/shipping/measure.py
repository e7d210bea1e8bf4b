"""Measures how the caller's objects differ from a fresh import, and gives the edits that make a trial equal to it.

The caller's modules are walked beside the description from `fresh.py`. An object that has a counterpart there stays
the trial's own, and is edited in place if its parts differ. Any other object is sent.
"""

from __future__ import annotations

import argparse
import datetime
import enum
import os
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from foldrunner.core.store.usage_files import Value
from foldrunner.shipping.digest import Digester, is_found_by_name
from foldrunner.shipping.fresh import Description, Node, Reader
from foldrunner.shipping.load import Edit, Route

VALUE = "value "
_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, PurePath, enum.Enum, datetime.date)
_DEFINITIONS = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_CODE = (*_DEFINITIONS, property, classmethod, staticmethod)


@dataclass(eq=False)
class Slot:
    """One place in the caller that holds a value: a global, an attribute, an item or a closure's cell."""

    holder: Any
    route: Route
    value: Any
    node: Node | None  # what a fresh import has in this place
    parent: Slot | None
    is_assigned: bool  # the caller's own code visibly assigns this place, or one that leads to it
    is_sent: bool = False
    error: Exception | None = None  # why it differs, and yet is not sent

    @property
    def key(self) -> Any:
        return self.route[-1]

    @property
    def name(self) -> str:
        return ".".join(map(str, self.route)).removeprefix("__main__.")


class Difference:
    """Collects what differs, as `walk_module` is given the caller's modules.

    Args:
        assigned: The id of the holder, and the key, of each place that the caller's own code visibly assigns.
    """

    def __init__(self, reader: Reader, fresh: Description, assigned: Collection[tuple[int, Any]]) -> None:
        self.slots: list[Slot] = []
        self.routes: dict[int, Route] = {}  # of the objects that stay the trial's own, by id
        self._reader, self._fresh, self._assigned = reader, fresh, assigned
        self._counterparts: dict[Node, Slot] = {}  # the slot in which each node's counterpart was first found
        self._slots_of: dict[int, list[Slot]] = defaultdict(list)  # by the id of their value
        self._removals: list[Edit] = []
        self._filled: list[Slot] = []  # their lists, sets and large dicts get the caller's content
        self._edited: set[int] = set()  # the identities of the nodes that are changed in place

    def walk_module(self, name: str, only: Collection[str] | None = None) -> None:
        module, node = sys.modules[name], self._fresh.modules.get(name)
        self.routes[id(module)] = (name,)
        fresh = (node and node.parts) or {}
        for key, value in sorted(self._reader.globals_of(name).items()):
            if only is None or key in only:
                self._walk(Slot(module, (name, key), value, fresh.get(key), None, (id(module), key) in self._assigned))

    def _walk(self, slot: Slot) -> None:
        value, node = slot.value, slot.node
        self.slots.append(slot)
        self._slots_of[id(value)].append(slot)
        if node is None or node.kind != self._reader.kind(value):
            slot.is_sent = True
        elif issubclass(type(value), _SCALARS) or type(value) is types.ModuleType:
            slot.is_sent = slot.is_assigned or self._differs(slot, node)
        elif node in self._counterparts or id(value) in self.routes:
            first = self._counterparts.get(node)
            # Python shares equal tuples as it pleases, so being the same object says nothing about them.
            is_equal_tuple = type(value) in (tuple, frozenset) and not self._differs(slot, node)
            slot.is_sent = not (is_equal_tuple or (first and first.value is value))
        else:
            self._compare(slot, node)

    def _compare(self, slot: Slot, node: Node) -> None:
        value = slot.value
        parts = None if node.parts is None else self._reader.parts(value)
        is_forced = slot.is_assigned and not issubclass(type(value), _DEFINITIONS)
        if parts is None and (is_forced or self._differs(slot, node)):
            if type(value) not in (list, set, dict):
                slot.is_sent = True
                return
            self._filled.append(slot)
        self._counterparts[node], self.routes[id(value)] = slot, slot.route
        if parts is None or node.parts is None:
            return
        for key, part in parts.items():
            is_assigned = is_forced or (id(value), key) in self._assigned
            self._walk(Slot(value, (*slot.route, key), part, node.parts.get(key), slot, is_assigned))
        for key in node.parts.keys() - parts.keys():
            self._removals.append(Edit("delete", value, key))
        if type(value) is dict and list(parts) != list(node.parts):
            self._removals.append(Edit("order", value, value=list(parts)))
        if node.parts.keys() != parts.keys():
            self._edited.add(node.identity)

    def _differs(self, slot: Slot, node: Node) -> bool:
        return self._reader.digested(slot.value).digest != node.digest

    def settle(self, copied_by: Callable[[Any], dict[int, Any]]) -> None:
        """Drops what cannot be pickled, and adds what shares an object with something that is sent.

        Args:
            copied_by: Pickles a value, and returns the objects that went into the pickle, by id. It may raise.
        """
        checked: set[Slot] = set()
        copied: dict[int, Any] = {}
        while unchecked := [slot for slot in self.sent() if slot not in checked]:
            for slot in unchecked:
                checked.add(slot)
                copied |= self._check(slot, copied_by)
            for node, slot in list(self._counterparts.items()):
                if (
                    node.parts is None
                    and not (slot in checked or slot in self._filled or slot.error)
                    and self._is_entangled(slot, node, copied)
                ):
                    self._send_too(slot, node)

    def _check(self, slot: Slot, copied_by: Callable[[Any], dict[int, Any]]) -> dict[int, Any]:
        is_filled = slot in self._filled
        try:
            copied = copied_by(slot.value.copy() if is_filled else slot.value)
        except Exception as error:
            slot.is_sent, slot.error = False, error
            if is_filled:
                self._filled.remove(slot)
            return {}
        edited = slot if is_filled else slot.parent
        if edited and edited.node:
            self._edited.add(edited.node.identity)
        return copied

    def _is_entangled(self, slot: Slot, node: Node, copied: Collection[int]) -> bool:
        """Tells whether an equal value must be sent all the same, such as the optimizer of a model that is sent."""
        if issubclass(type(slot.value), _DEFINITIONS):
            return False
        if not self._edited.isdisjoint(node.holds):  # an edit would change the trial's, and did not the caller's
            return True
        holds = self._reader.digested(slot.value).holds
        return any(inner in copied and inner not in self.routes for inner in holds)

    def _send_too(self, slot: Slot, node: Node) -> None:
        if type(slot.value) in (list, set, dict):
            self._filled.append(slot)
            return
        del self._counterparts[node], self.routes[id(slot.value)]
        for alias in self._slots_of[id(slot.value)]:
            alias.is_sent = True

    def route_to(self, value: Any) -> Route | None:
        """Returns the route by which a pickle is to refer to an object that stays the trial's own."""
        route = self.routes.get(id(value))
        if route is None or type(value) in (tuple, frozenset) or _is_scalar(value):
            return None
        is_importable = issubclass(type(value), _DEFINITIONS) and is_found_by_name(value)
        return None if is_importable and value.__module__ != "__main__" else route

    def is_a_patch(self, definition: types.FunctionType | type) -> bool:
        """Tells whether the name of this function or class leads to it only in the caller, who has put it there."""
        for slot in self._slots_of.get(id(definition), ()):
            if slot.is_sent and slot.name == f"{definition.__module__}.{definition.__qualname__}":
                return True
        return False

    def has_assigned_part(self, slot: Slot) -> bool:
        return any(holder == id(slot.value) for holder, _ in self._assigned)

    def sent(self) -> list[Slot]:
        return [*(slot for slot in self.slots if slot.is_sent), *self._filled]

    def edits(self) -> list[Edit]:
        settings = [Edit("set", slot.holder, slot.key, slot.value) for slot in self.slots if slot.is_sent]
        fillings = [Edit("fill", slot.value, value=slot.value.copy()) for slot in self._filled]
        return [*settings, *fillings, *self._removals]

    def values(self, digester: Digester, mentioned: Collection[str]) -> dict[str, Value]:
        """Returns each value's part of the fingerprint, by label.

        Args:
            mentioned: The names in the code that only the caller runs, which may have changed those objects.
        """
        values, sent = {}, set(self.sent())
        for slot in self.slots:
            node, is_scalar = slot.node, _is_scalar(slot.value)
            if slot in sent:
                is_set = node is None or slot.is_assigned or (slot.key in mentioned and not is_scalar)
                fresh, names = (node.digest or node.kind) if node else "", self._names_of(slot)
                for suffix, part in _counted_apart(slot.value).items():
                    value = Value(digester.digest(part), fresh, "sent" if is_scalar else "sent data", names)
                    values[VALUE + slot.name + suffix] = value._replace(origin="set") if is_set else value
            elif node and node.parts is None and not slot.error and not issubclass(type(slot.value), _CODE):
                is_data = not is_scalar and slot.route[0] not in self._fresh.late
                value = Value(node.digest, node.digest, "data" if is_data else "own", self._names_of(slot))
                values[VALUE + slot.name] = value
        for slot in self._counterparts.values():
            if slot.node and slot.node.parts is not None and type(slot.value) is not types.FunctionType:
                self._add_keys(slot, slot.node.parts, digester, values)
        return values

    def _add_keys(self, slot: Slot, fresh: Iterable[Any], digester: Digester, values: dict[str, Value]) -> None:
        """Counts the keys that the caller has deleted or put in another order, which no slot shows."""
        own = list(self._reader.parts(slot.value) or ())
        kept = [key for key in own if key in fresh]
        if kept != list(fresh) and (type(slot.value) is dict or set(kept) != set(fresh)):
            value = Value(digester.digest(kept), digester.digest(list(fresh)), "set", self._names_of(slot))
            values[f"{VALUE}{slot.name} (its keys)"] = value

    def _names_of(self, slot: Slot) -> str:
        """Returns every name by which code could reach this value or one of its holders."""
        names, seen, queue = set(), {slot}, [slot]
        for current in queue:  # grows as it goes
            names.add(str(current.key))
            if current.parent is None:
                names.add("*" + current.route[0].rpartition(".")[2])
                names.update(f"*{alias.key}" for alias in self._slots_of.get(id(current.holder), ()))
            aliases = [] if _is_scalar(current.value) else self._slots_of[id(current.value)]
            for other in (*aliases, current.parent):
                if other and other not in seen:
                    seen.add(other)
                    queue.append(other)
        return " ".join(sorted(names))


def _is_scalar(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, _SCALARS) or kind.__name__ in ("device", "dtype") or value is os.environ


def _counted_apart(value: Any) -> dict[str, Any]:
    """Splits parsed arguments into their attributes, since only those count that the task reads."""
    if type(value) is argparse.Namespace:
        return {f".{name}": part for name, part in vars(value).items()}
    return {"": value}
