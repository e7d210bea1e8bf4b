"""Decides whether and how a trial is tried again, in pure functions of plain values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from foldrunner.core.options.run_options import Options
from foldrunner.core.store.records import FAILED, OUT_OF_MEMORY, CheckpointState, Result, RetryReason, TrialRef

SKIPPED_BATCHES = (
    "it caught torch's out-of-memory error amid its training and went on, so its numbers lack those batches. "
    "Use a smaller batch, on_oom or more memory"
)


@dataclass(frozen=True)
class Job:
    """A trial that waits for its next attempt."""

    trial: TrialRef
    attempt: int = 1
    failures: int = 0
    start_empty: bool = False  # set aside what earlier attempts left in trial.dir
    restores: int | None = None  # with `start_empty`: an attempt whose files, set aside earlier, come back
    overrides: dict[str, Any] = field(default_factory=dict)  # the steps of on_oom taken so far
    diagnosis: str | None = None  # of the earlier attempt that ran short of memory

    @property
    def params(self) -> dict[str, Any]:
        return self.trial.config.params | self.overrides


def next_overrides(job: Job, on_oom: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """Returns the next entry of `on_oom` that changes a parameter, added to those before it."""
    levels: list[dict[str, Any]] = [{}]
    for step in on_oom:
        levels.append(levels[-1] | step)
    reached = max((index for index, level in enumerate(levels) if level == job.overrides), default=0)
    return next((level for level in levels[reached + 1 :] if job.trial.config.params | level != job.params), None)


def has_skipped_batches(result: Result) -> bool:
    """Tells whether an attempt trained on after an out-of-memory error, so that its checkpoints are unusable too."""
    return (result.error or "").startswith(SKIPPED_BATCHES)


def free_retry_reason(
    job: Job, result: Result, checkpoints: CheckpointState, options: Options, budget_is_automatic: bool
) -> RetryReason | None:
    """Returns why the trial gets another attempt that does not use up `retries`, or `None`.

    The reasons are a larger automatic budget, a restart from a checkpoint, and the next entry of `on_oom`.
    """
    # A done trial whose allocator refused something may have chosen a smaller batch over our guess.
    if budget_is_automatic and (result.status == "gpu_oom" or (result.status == "done" and result.allocator_ooms)):
        return "more room"
    if checkpoints.restart and result.status == "cancelled":
        return "restart"
    if result.status not in OUT_OF_MEMORY:
        return None
    if options.restarts and checkpoints.resumable and checkpoints.advanced and not has_skipped_batches(result):
        return "restart"
    return None if next_overrides(job, options.on_oom) is None else "on_oom"


def next_job(job: Job, result: Result, checkpoints: CheckpointState, options: Options) -> Job | None:
    again = replace(job, attempt=job.attempt + 1, start_empty=False, restores=None)
    if result.retry_reason == "more room":
        return replace(again, start_empty=True) if result.allocator_ooms else again
    if result.retry_reason == "restart":
        return replace(again, diagnosis=result.diagnosis)
    if result.retry_reason == "on_oom":
        overrides = next_overrides(job, options.on_oom) or {}
        return replace(again, start_empty=True, overrides=overrides, diagnosis=result.diagnosis)
    if result.status in FAILED and job.failures < options.retries:
        return replace(again, failures=job.failures + 1)
    return None


def names_a_fault(diagnosis: str) -> bool:
    return not diagnosis.startswith(("steady", "unknown"))


def trial_diagnosis(job: Job, own: str) -> str:
    """Returns the diagnosis to show for the trial.

    A short last attempt that went well must not hide why the earlier ones did not.
    """
    if job.diagnosis and names_a_fault(job.diagnosis) and not names_a_fault(own):
        note = " (Seen in an earlier attempt.)"
        return job.diagnosis.removesuffix(note) + note
    return own
