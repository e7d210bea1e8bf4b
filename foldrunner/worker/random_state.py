"""What a checkpoint keeps of the random generators, so that a resumed trial draws what an unbroken one would."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from foldrunner.options.checks import is_instance
from foldrunner.worker.generators import global_states, restore_global_states, set_state, state_of
from foldrunner.worker.held_generators import Held, Roots, generators_in, variables_in_reach


class RandomState:
    """Held generators are looked for at `load_checkpoint()`, where the program stands alike in every attempt."""

    def __init__(self) -> None:
        self._data: Roots = []
        self._held: list[Held] = []
        self._checks_left = 0
        self._late_before: list[Any] = []

    def find_generators(self, data: Roots) -> None:
        self._data = list(data)
        self._held = [held._replace(owner=None) for held in self._look()]  # which the task may want to free

    def _look(self) -> list[Held]:
        return list(generators_in([*self._data, *variables_in_reach()], not_inside=(RandomState,)))

    def capture(self) -> dict[str, Any]:
        return {"generators": global_states(), "held": [(held.path, state_of(held.generator)) for held in self._held]}

    def restore(self, saved: Mapping[str, Any]) -> None:
        states = list(saved.get("held", []))
        for held in self._held:
            paths = [path for path, _ in states]
            if held.path in paths:  # two functions of one name can give a path twice
                set_state(held.generator, states.pop(paths.index(held.path))[1])
        restore_global_states(saved["generators"])
        self._checks_left = 2

    def replaying_generator(self) -> str | None:
        """Asked at each save: one that was made too late to be restored, and so began again."""
        if not self._checks_left:
            return None
        self._checks_left -= 1
        restored = {id(held.generator) for held in self._held}
        late = [held for held in self._look() if id(held.generator) not in restored]
        # One that is made anew for each epoch has nothing to remember. A transform seldom is.
        lasting = set(map(id, self._late_before))
        self._late_before = [held.generator for held in late]
        for held in late:
            is_of_a_transform = held.is_of_monai and not is_instance(held.owner, "monai.transforms", "Compose")
            if is_of_a_transform or (id(held.generator) in lasting and not held.is_of_monai):
                return held.path.rpartition(":")[2]
        return None
