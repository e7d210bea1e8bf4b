"""Where each trial of a run stands, worked out from the files alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from foldrunner.store.attempts import AttemptFolder, TrialFolder
from foldrunner.store.folder import RunFolder
from foldrunner.store.records import Manifest, Result, Status, TrialRef


@dataclass(frozen=True)
class TrialState:
    trial: TrialRef
    folder: TrialFolder
    result: Result  # of the latest attempt; an empty one while there is none
    latest: AttemptFolder | None = None

    @property
    def status(self) -> Status:
        return self.result.status

    @property
    def params(self) -> dict[str, Any]:
        """Those really used, after `on_oom`."""
        return self.trial.config.params | self.result.overrides

    @property
    def input_changed(self) -> bool:
        return self.latest is not None and self.result.input_digest != self.trial.input_digest

    @property
    def attempts(self) -> int:
        return self.latest.number if self.latest else 0


def read_states(
    folder: RunFolder, manifest: Manifest, *, as_writer: bool = False, only: Sequence[TrialRef] | None = None
) -> list[TrialState]:
    """`as_writer`: the caller holds the lock itself, so nothing is running."""
    writer = folder.writer()
    live_writer = writer.get("id") if not as_writer and folder.has_writer() else None
    unstarted = Result("cancelled", error=writer["stopped"]) if writer.get("stopped") else Result("pending")
    states = []
    for trial in manifest.trials() if only is None else only:
        trial_folder = folder.trial(trial.id)
        if attempts := trial_folder.attempts():
            result = _standing(attempts[-1], live_writer, writer.get("diagnoses", {}))
            states.append(TrialState(trial, trial_folder, result, attempts[-1]))
        else:
            states.append(TrialState(trial, trial_folder, unstarted))
    return states


def _standing(attempt: AttemptFolder, live_writer: str | None, diagnoses: dict[str, str]) -> Result:
    result = attempt.result()
    if result is None or result.code is None:  # the parent has not closed this attempt
        spec = attempt.spec_if_sound()
        if spec and spec.writer == live_writer:
            return Result("running", overrides=spec.overrides, diagnosis=diagnoses.get(spec.trial.id))
        result = result or Result("cancelled", error="the run was killed while it was running")
        result = (
            replace(result, code=spec.code, overrides=spec.overrides, input_digest=spec.trial.input_digest)
            if spec
            else result
        )
    if result.sequel or (live_writer and result.status == "cancelled"):
        return replace(result, status="pending", error=None)
    return result
