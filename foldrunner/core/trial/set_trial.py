"""The `Trial` that `predict` is given: a trained trial's parameters and files, with an external set as its cases."""

from __future__ import annotations

import functools
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foldrunner.core.store import mapped
from foldrunner.core.store.attempts import AttemptFolder, TrialFolder
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.predictions import read_predictions
from foldrunner.core.store.records import SplitInfo
from foldrunner.core.store.sets import Per
from foldrunner.core.trial.checkpoints import Checkpoints
from foldrunner.core.trial.prediction_values import PredictionError
from foldrunner.core.trial.ranks import own_rank
from foldrunner.core.trial.trial import Trial, take
from foldrunner.errors import FoldrunnerError

if TYPE_CHECKING:
    from foldrunner.core.store.states import TrialState


@dataclass(frozen=True)
class Member:
    """One trained trial of an ensemble."""

    id: str
    split: SplitInfo
    params: dict[str, Any]
    dir: str
    attempts: int  # that it had when the call was made

    @classmethod
    def of(cls, state: TrialState) -> Member:
        attempts = state.folder.attempts()[-1].number
        return cls(state.trial.id, state.trial.split, state.params, str(state.folder.work), attempts)


@dataclass(frozen=True)
class Members:
    """Tells one trial of a set which trained trials it predicts with: one, or all of a config."""

    run: str
    set_name: str
    per: Per
    trained: list[Member]

    def placeholders(self) -> dict[str, Any]:
        """Returns the values of a command line that are the trained trial's."""
        return {**self.trained[0].params, "dir": self.trained[0].dir} if self.per == "trial" else {}


def read_members(folder: TrialFolder) -> Members:
    members: Members = pickle.loads(folder.input_file.read_bytes())
    return members


class SetTrial(Trial):
    """Predicts an external set. Whatever foldrunner writes for it goes to its own folder, never to a trained one's."""

    def __init__(self, folder: AttemptFolder) -> None:
        super().__init__(folder)
        self._members = members = read_members(folder.trial)
        self.test = members.set_name
        self.dirs = [Path(member.dir) for member in members.trained]
        if members.per == "trial":
            self.dir = self.dirs[0]
            self.params = members.trained[0].params | self._spec.overrides

    @property
    def train_indices(self) -> Any:
        raise FoldrunnerError("trial.data is the external set here, and has no training cases. Use trial.train.")

    @functools.cached_property
    def train(self) -> Any:
        """The cases that the trial was trained on; `None` in a run without data."""
        if self._members.per == "config":
            raise FoldrunnerError("With per='config' there is no trial.train, as each of trial.dirs had its own cases.")
        run = RunFolder(self._members.run)
        data = run.manifest().data
        if data is None:
            return None
        return take(mapped.load(run.payload_file(data.payload)), run.indices(self._members.trained[0].split)["train"])

    def load_checkpoint(self) -> Any:
        """Returns the trained trial's last checkpoint. With `per="config"`, checkpoints are the call's own."""
        if self._members.per == "config":
            return super().load_checkpoint()
        state = Checkpoints(TrialFolder(self.dir.parent).attempt(1)).peek()
        if state is None:  # `if state := ...` would go on to predict with an untrained model
            raise FoldrunnerError(f"There is no checkpoint in {self.dir}. Load the file that the task has saved there.")
        return state

    def save_checkpoint(self, state: Any) -> None:
        if self._members.per == "trial":
            raise FoldrunnerError("A test trains nothing, so it saves no checkpoint. Pass a function that predicts.")
        super().save_checkpoint(state)

    def save_predictions(self, values: Any) -> None:
        self._refuse_retrained()
        super().save_predictions(values)
        if self._members.per == "trial" and own_rank().is_first:
            self._refuse_what_has_no_mean()

    def _refuse_retrained(self) -> None:
        run = RunFolder(self._members.run)
        for member in self._members.trained:
            if run.trial(member.id).attempt(member.attempts + 1).exists:
                raise FoldrunnerError(f"{member.id} began to train again meanwhile. Test again once it is done.")

    def _refuse_what_has_no_mean(self) -> None:
        """Checks the predictions as they were stored, where all their forms have become a few."""
        _, values = read_predictions(self._folder.trial, make_array=lambda array: 0.0) or ([], [])
        for value in values:
            if _is_numeric(value):
                continue
            self._folder.trial.predictions_file.unlink()
            raise PredictionError(
                "The trials' predictions are averaged, so each must be a number or an array, such as the classes' "
                f"probabilities, not {str(value)[:80]}. The mean of their scores is not the ensemble's score: to save "
                "scores or files, pass per='config' and build the ensemble from trial.dirs."
            )


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, list) else isinstance(value, (int, float))
