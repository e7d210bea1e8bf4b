"""What follows an attempt. Pure functions of plain values."""

from __future__ import annotations

from dataclasses import dataclass, replace

from foldrunner.store.records import FAILED, Result, TrialRef


@dataclass(frozen=True)
class Job:
    """A trial that waits for its next attempt."""

    trial: TrialRef
    attempt: int = 1
    failures: int = 0
    start_empty: bool = False  # set aside what earlier attempts left in trial.dir
    inherits: str | None = None  # the code of an earlier attempt whose files this one may build on


def outgrew(result: Result) -> bool:
    """Also a done trial whose allocator refused something: it may have skipped batches over our guess."""
    return result.status == "gpu_oom" or (result.status == "done" and result.allocator_ooms > 0)


def next_job(job: Job, result: Result, retries: int) -> Job | None:
    again = replace(job, attempt=job.attempt + 1, start_empty=False)
    if result.outgrew_guess:
        return replace(again, start_empty=result.allocator_ooms > 0)
    if result.status in FAILED and job.failures < retries:
        return replace(again, failures=job.failures + 1)
    return None
