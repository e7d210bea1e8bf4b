"""A trial's next attempt, on its way to a node and across requeues."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from foldrunner.core.options.run_options import Options
from foldrunner.core.scheduler.recovery import Job, next_job
from foldrunner.core.store.attempts import AttemptFolder, TrialFolder
from foldrunner.core.store.records import Result, TrialRef


def stored_job(job: Job) -> dict[str, Any]:
    return {name: value for name, value in vars(job).items() if name != "trial"}


def remaining_job(trial: TrialRef, stored: dict[str, Any], folder: TrialFolder, options: Options) -> Job | None:
    """What is left of a submitted job after the attempts made since. Retries and `on_oom` keep their count."""
    job = Job(trial, **{name: value for name, value in stored.items() if name != "inherits"})  # as 0.1.0 stored it
    for attempt in folder.attempts():
        if attempt.number < job.attempt:
            continue
        job, result = replace(job, attempt=attempt.number), _closed(attempt)
        following = next_job(job, result, attempt.checkpoint_state(), options)
        if following is None and result.status != "cancelled":
            return None
        job = following or replace(job, attempt=job.attempt + 1, start_empty=False, restores=None)
    return job


def _closed(attempt: AttemptFolder) -> Result:
    """Completes the result of an attempt whose task was killed, so that it does not read as running again."""
    result = attempt.result() or Result("cancelled", error="its SLURM job was killed and requeued")
    if result.code is None and (spec := attempt.spec_if_sound()):
        result = replace(result, code=spec.code, overrides=spec.overrides, input_digest=spec.trial.input_digest)
        attempt.write_result(result)
    return result
