"""One running attempt, as the parent sees it."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from foldrunner.scheduler.gpus import Grant
from foldrunner.scheduler.recovery import Job
from foldrunner.store.attempts import AttemptFolder
from foldrunner.store.records import AttemptSpec, Status
from foldrunner.system.processes import ProcessTree


@dataclass
class Usage:
    """GPU figures are of the fullest card, since a budget is per card. `None` is unknown."""

    gpu: int | None = None
    peak_gpu: int | None = None
    gpu_by_own_account: dict[str, int] = field(default_factory=dict)
    ram: int | None = None
    peak_ram: int | None = None
    peak_mapped_files: int = 0


@dataclass
class Attempt:
    job: Job
    spec: AttemptSpec
    folder: AttemptFolder
    tree: ProcessTree
    port: int
    grant: Grant | None = None
    usage: Usage = field(default_factory=Usage)
    stopped: tuple[Status, str] | None = None
    began: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    def stop(self, status: Status, reason: str) -> None:
        """The first reason stands. One that is out of memory gets no time to clean up: it endangers others."""
        self.stopped = self.stopped or (status, reason)
        self.tree.stop(at_once=status in ("gpu_oom", "ram_oom"))
