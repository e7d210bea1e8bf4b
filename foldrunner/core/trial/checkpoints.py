"""Saves and loads a trial's checkpoint, with the state of its random generators."""

from __future__ import annotations

import hashlib
import json
import pickle
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from foldrunner.core.options.checks import is_instance
from foldrunner.core.store import files, mapped
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.records import CheckpointState
from foldrunner.core.trial.generators import (
    Held,
    Roots,
    generators_in,
    global_states,
    restore_global_states,
    set_state,
    state_of,
    variables_in_reach,
)
from foldrunner.core.trial.ranks import own_rank

_ZIP_MAGIC = b"PK"  # how torch.save's files begin


class Checkpoints:
    def __init__(self, folder: AttemptFolder) -> None:
        self._folder = folder
        self._path = folder.trial.checkpoint
        self._state = CheckpointState()
        self._loaded: tuple[float | None, str] | None = None
        self._random = RandomState()
        self._saves = 0  # over all attempts

    def load(self, data: Roots) -> Any:
        self._update(resumable=True)
        self._random.find_generators(data)
        saved = self._read()
        if saved is None:
            return None
        self._update(loaded=True, loaded_step=saved["step"])
        self._loaded = self._loaded or (saved["step"], _fingerprint(saved["state"]))
        self._saves = saved.get("save", 0)
        self._random.restore(self._generators_of_own_rank() or saved)
        return saved["state"]

    def peek(self) -> Any:
        """Returns what `load` would, and restores no generator."""
        saved = self._read()
        return None if saved is None else saved["state"]

    def _read(self) -> Any:
        try:
            with open(self._path, "rb") as file:
                is_torch = file.read(2) == _ZIP_MAGIC
                file.seek(0)
                return mapped.unpickled(file, lambda: self._load_torch(file) if is_torch else pickle.load(file))
        except FileNotFoundError:
            return None

    def _generators_of_own_rank(self) -> dict[str, Any] | None:
        """Returns a later rank's own generators, or `None` if it does not call `save_checkpoint()`."""
        try:
            content = self._folder.trial.rank_generators_file(own_rank().number, self._saves).read_bytes()
        except FileNotFoundError:
            return None
        saved: dict[str, Any] = pickle.loads(content)
        return saved if saved["save"] == self._saves else None

    def _load_torch(self, file: Any) -> Any:
        import torch

        # On its card the state would be a second copy beside the model, and every rank's would go to rank 0's card.
        return torch.load(file, map_location="cpu", weights_only=False)

    def save(self, state: Any, step: float | None, shortage: str | None, warn: Callable[[str], None]) -> bool:
        """Returns whether the attempt is to end here. `shortage` says why memory will not last, if it will not."""
        self._saves += 1
        rank, generators = own_rank(), {"save": self._saves, **self._random.capture()}
        if not rank.is_first:  # ranks hold the same state, but each draws its own numbers
            files.publish(self._folder.trial.rank_generators_file(rank.number, self._saves), pickle.dumps(generators))
            return False
        with files.publishing(self._path) as file:
            _dump({"state": state, "step": step, **generators}, file)
        if self._random.warning:
            warn(self._random.warning)
        if not self._state.advanced and self._is_progress(step):
            self._update(advanced=True)
        reason = shortage or self._folder.control().restart
        if reason and self._state.resumable and self._state.advanced and _may_end_process():
            self._update(restart=reason)
            return True
        return False

    def _is_progress(self, step: float | None) -> bool:
        """Whether the checkpoint that was just saved is further on than the one that was loaded."""
        if self._loaded is None:
            return True
        loaded_step, fingerprint = self._loaded
        if step is not None and loaded_step is not None and step > loaded_step:
            return True
        return _fingerprint(self.peek()) != fingerprint  # read back, as the bytes of a tensor name its device

    def _update(self, **changes: Any) -> None:
        if (state := replace(self._state, **changes)) != self._state:
            self._state = state
            if own_rank().is_first:
                self._folder.events.add("checkpoints", asdict(state))


def _may_end_process() -> bool:
    """Whether a restart is safe here.

    Other ranks would hang or crash on a rank that leaves, and a thread can end only itself.
    """
    return own_rank().is_alone and threading.current_thread() is threading.main_thread()


def _dump(value: Any, file: Any) -> None:
    if torch := sys.modules.get("torch"):
        torch.save(value, file)
    else:
        pickle.dump(value, file)


class _HashingFile:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()

    def write(self, content: Any) -> int:
        self.hash.update(content)
        return len(content)

    def flush(self) -> None:
        pass


def _fingerprint(state: Any) -> str:
    file = _HashingFile()
    _dump(state, file)
    return file.hash.hexdigest()


def _generator_digest(state: Any) -> str:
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
        return cls(held.path, held.generator, is_of_a_transform, _generator_digest(state_of(held.generator)))

    @property
    def name(self) -> str:
        return self.path.rpartition(":")[2]

    def has_drawn(self) -> bool:
        """Whether the generator has drawn since this was last asked."""
        before, self.last_seen = self.last_seen, _generator_digest(state_of(self.generator))
        return self.last_seen != before


class RandomState:
    """Saves and restores the random generators, so that a resumed trial draws what an unbroken one would.

    The global ones are always restored. Held ones are found at `load_checkpoint()`, where the program is at the same
    place in every attempt, so that their paths match.
    """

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
        self._followed = self._find()

    def _find(self) -> list[_Followed]:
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
            drew_only_before = followed.draws_in_loop is False and _generator_digest(state) != followed.last_seen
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
        """Finds generators that may repeat their draws.

        A generator that stands where it stood at the first attempt's first save has begun again, or is idle.
        """
        present = self._find()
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
