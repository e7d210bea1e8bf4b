"""One running attempt, as the parent sees it."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass, field

from foldrunner.core.scheduler.events import Running
from foldrunner.core.scheduler.gpu_pool import Grant
from foldrunner.core.scheduler.parts import Recorder, RunningCommand
from foldrunner.core.scheduler.process_pool import Setting
from foldrunner.core.scheduler.recovery import Job
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.records import AttemptSpec, Status, figure_name
from foldrunner.core.system.host_memory import kills_by_the_system
from foldrunner.core.system.processes import ProcessTree


@dataclass
class Usage:
    """What an attempt's processes hold. `None` is unknown."""

    gpu: int | None = None  # on the fullest card, since a budget is per card
    peaks_by_card: dict[int, int] = field(default_factory=dict)
    gpu_by_own_account: dict[str, int] = field(default_factory=dict)  # with contexts, where NVML cannot tell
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
    setting: Setting
    recorder: Recorder
    grant: Grant | None = None
    command: RunningCommand | None = None
    usage: Usage = field(default_factory=Usage)
    stopped: tuple[Status, str] | None = None
    kills_before: int = field(default_factory=kills_by_the_system)
    peaks_told: dict[str, int] = field(default_factory=dict)
    began: float = field(default_factory=time.monotonic)

    @property
    def name(self) -> str:
        return self.job.trial.id

    @property
    def is_prepare(self) -> bool:
        return self.job.trial.is_prepare

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    def as_running(self) -> Running:
        return Running(
            self.job.trial,
            self.folder,
            self.seconds,
            is_stopping=self.stopped is not None,
            gpu=self.usage.gpu,
            ram=self.usage.ram,
            gpu_budget=self.spec.gpu_budget,
        )

    def follow(self) -> None:
        """Keeps up the timeline, and tells the attempt the peaks that only the parent can read."""
        self.recorder.follow()
        if self.command:
            self.command.follow()
        peaks = {figure_name("gpu", card): peak for card, peak in self.usage.peaks_by_card.items()}
        peaks["ram"] = self.usage.peak_ram or 0
        has_risen = any(peak > 1.002 * self.peaks_told.get(name, 0) for name, peak in peaks.items())
        if has_risen and (self.spec.restart_limits or self.spec.cards):
            self.peaks_told = peaks
            with contextlib.suppress(OSError):
                self.folder.update_control(peaks=peaks)

    def stop(self, status: Status, reason: str, *, at_once: bool = False) -> None:
        """Stops the attempt, and keeps the first reason. Out of memory it endangers others, so it is killed at once."""
        self.stopped = self.stopped or (status, reason)
        self.tree.stop(at_once=at_once or status in ("gpu_oom", "ram_oom"))
