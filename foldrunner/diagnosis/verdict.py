"""From a timeline to a verdict."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from foldrunner.store.records import Status
from foldrunner.store.timeline import Timeline

Verdict = Literal["leak", "spike", "cache", "too_big", "neighbour", "steady", "unknown"]


@dataclass(frozen=True)
class Diagnosis:
    verdict: Verdict
    explanation: str  # the evidence, then the next step

    def __str__(self) -> str:
        return f"{self.verdict}: {self.explanation}"


def diagnose(timeline: Timeline, status: Status) -> Diagnosis:
    """`status` is "running" for an attempt that is still going, or that ended for a restart."""
    return Diagnosis("unknown", "too few readings.")
