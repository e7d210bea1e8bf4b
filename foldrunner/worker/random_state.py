"""What a checkpoint keeps of the random generators, so that a resumed trial draws what an unbroken one would.

The global ones are always restored. Held ones are looked for at `load_checkpoint()`, where the program stands alike in
every attempt, so that their paths match.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from foldrunner.options.checks import is_instance
from foldrunner.worker.generators import global_states, restore_global_states, set_state, state_of
from foldrunner.worker.held_generators import Held, Roots, generators_in, variables_in_reach


def _fingerprint(state: Any) -> str:
    return hashlib.sha256(json.dumps(state, default=lambda array: array.tolist()).encode()).hexdigest()[:16]


@dataclass
class _Followed:
    """A held generator without its owner, which the task may want to free."""

    path: str
    generator: Any
    is_of_a_transform: bool
    last_seen: str
    draws_in_loop: bool | None = None  # unknown until there have been two saves

    @classmethod
    def of(cls, held: Held) -> _Followed:
        is_of_a_transform = held.is_of_monai and not is_instance(held.owner, "monai.transforms", "Compose")
        return cls(held.path, held.generator, is_of_a_transform, _fingerprint(state_of(held.generator)))

    @property
    def name(self) -> str:
        return self.path.rpartition(":")[2]

    def has_drawn(self) -> bool:
        """Since this was last asked."""
        before, self.last_seen = self.last_seen, _fingerprint(state_of(self.generator))
        return self.last_seen != before


class RandomState:
    def __init__(self) -> None:
        self.warning: str | None = None
        self._data: Roots = []
        self._followed: list[_Followed] = []
        self._saves = 0  # in this process
        self._at_first_save: list[str] | None = None  # the fingerprints of all generators, in the first attempt
        self._restored: set[int] = set()  # ids, which `_followed` keeps from being reused
        self._restored_blindly: list[_Followed] = []
        self._begun_again: list[_Followed] = []

    def find_generators(self, data: Roots) -> None:
        self._data = list(data)
        self._followed = self._look()

    def _look(self) -> list[_Followed]:
        found = generators_in([*self._data, *variables_in_reach()], not_inside=(RandomState,))
        return [_Followed.of(held) for held in found]

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._at_first_save = saved.get("at_first_save")
        stored = list(saved.get("held", []))
        for followed in self._followed:
            paths = [path for path, _, _ in stored]
            if followed.path not in paths:
                continue
            # Taken out, as two functions of one name can give a path twice.
            _, state, followed.draws_in_loop = stored.pop(paths.index(followed.path))
            # One that drew only before the loop, such as for a hold-out, has to draw the same again.
            drew_only_before = followed.draws_in_loop is False and _fingerprint(state) != followed.last_seen
            if drew_only_before and not followed.is_of_a_transform:
                continue
            set_state(followed.generator, state)
            self._restored.add(id(followed.generator))
            if followed.has_drawn() and followed.draws_in_loop is None and not followed.is_of_a_transform:
                self._restored_blindly.append(followed)
        restore_global_states(saved["generators"])

    def capture(self) -> dict[str, Any]:
        self._saves += 1
        for followed in self._followed:
            has_drawn = followed.has_drawn()
            if self._saves > 1:
                followed.draws_in_loop = followed.draws_in_loop or has_drawn
        if self._saves == 1:
            self._compare_first_saves()
        else:
            self._check_later_save()
        held = [(one.path, state_of(one.generator), one.draws_in_loop) for one in self._followed]
        return {"generators": global_states(), "held": held, "at_first_save": self._at_first_save}

    def _compare_first_saves(self) -> None:
        """A generator that stands where it stood at the first attempt's first save has begun again, or is idle."""
        present = self._look()
        if self._at_first_save is None:
            self._at_first_save = [followed.last_seen for followed in present]
            return
        for followed in present:
            if followed.last_seen not in self._at_first_save or id(followed.generator) in self._restored:
                continue
            if followed.is_of_a_transform:
                self._warn_of_replay(followed)
            self._begun_again.append(followed)

    def _check_later_save(self) -> None:
        for followed in self._begun_again:
            if followed.has_drawn():
                self._warn_of_replay(followed)
        for followed in self._restored_blindly:
            if not followed.draws_in_loop:
                self.warning = (
                    f"It went on from a checkpoint, and the random generator `{followed.name}` drew other numbers "
                    "before the loop than at first. Call load_checkpoint() after those draws."
                )

    def _warn_of_replay(self, followed: _Followed) -> None:
        self.warning = (
            f"It went on from a checkpoint, but the random generator `{followed.name}` began again and repeated its "
            "first draws. Make it before load_checkpoint(), or keep it in the saved state."
        )
