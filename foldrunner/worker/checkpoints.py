"""Checkpoints, and the decision to go on from one in a fresh process."""

from __future__ import annotations

import hashlib
import pickle
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from foldrunner.store import files
from foldrunner.store.attempts import AttemptFolder
from foldrunner.store.records import CheckpointState
from foldrunner.worker.held_generators import Roots
from foldrunner.worker.random_state import RandomState
from foldrunner.worker.ranks import own_rank

_ZIP_MAGIC = b"PK"  # how torch.save's files begin


class Restart(SystemExit):
    """Ends the attempt after a save. Not an `Exception`, so a loop that skips bad batches lets it through."""

    def __init__(self) -> None:
        super().__init__(75)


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
        self._update(loaded=True)
        self._loaded = self._loaded or (saved["step"], _fingerprint(saved["state"]))
        self._saves = saved.get("save", 0)
        self._random.restore(self._generators_of_own_rank() or saved)
        return saved["state"]

    def peek(self) -> Any:
        """What `load` would give. No generator is restored."""
        saved = self._read()
        return None if saved is None else saved["state"]

    def _read(self) -> Any:
        try:
            with open(self._path, "rb") as file:
                is_torch = file.read(2) == _ZIP_MAGIC
                file.seek(0)
                return self._load_torch(file) if is_torch else pickle.load(file)
        except FileNotFoundError:
            return None

    def _generators_of_own_rank(self) -> dict[str, Any] | None:
        """`None` for the first rank, and for one that does not call `save_checkpoint()`."""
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

    def save(self, state: Any, step: float | None, shortage: str | None, warn: Callable[[str], None]) -> None:
        """`shortage` says why memory will not last until the next save, if it will not."""
        self._saves += 1
        rank, generators = own_rank(), {"save": self._saves, **self._random.capture()}
        if not rank.is_first:  # ranks hold the same state, but each draws its own numbers
            files.publish(self._folder.trial.rank_generators_file(rank.number, self._saves), pickle.dumps(generators))
            return
        with files.publishing(self._path) as file:
            _dump({"state": state, "step": step, **generators}, file)
        if self._random.warning:
            warn(self._random.warning)
        if not self._state.advanced and self._is_progress(step):
            self._update(advanced=True)
        reason = shortage or self._folder.restart_request()
        if reason and self._state.resumable and self._state.advanced and _may_end_process():
            self._update(restart=reason)
            raise Restart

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
                self._folder.write_checkpoint_state(state)


def _may_end_process() -> bool:
    """Other ranks would hang or crash on a rank that leaves, and a thread can end only itself."""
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
