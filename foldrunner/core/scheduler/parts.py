"""What the scheduler needs of the other packages. It is handed these parts, and imports none of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from foldrunner.core.scheduler.recovery import Job
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import AttemptSpec, Manifest, Result, Status, TrialRef


@dataclass(frozen=True)
class MemoryLimits:
    """What an attempt may take, and what there was as it began. `None` is no limit, or unknown."""

    gpu_budget: int | None = None
    allocator_cap: int | None = None
    gpu_capacity: int | None = None
    ram_budget: int | None = None
    ram_capacity: int | None = None


class Diagnosis(Protocol):
    """Says why memory grew. Its `str` is the whole sentence."""

    @property
    def verdict(self) -> str: ...


class Recorder(Protocol):
    """Records one attempt's memory, and diagnoses it."""

    @property
    def diagnosis(self) -> Diagnosis | None: ...

    def add(self, **figures: int) -> None:
        """Takes a reading from outside. The watches call this from their threads."""

    def note_others(self, held: int) -> None:
        """Takes the host memory of all the attempt's processes but the largest."""

    def follow(self) -> None:
        """Reads what the attempt's processes have measured since the last round."""

    def error_that_ended_it(self) -> Status | None: ...

    def finish(self, status: Status) -> Diagnosis: ...


class Shipment(Protocol):
    """Knows what the attempts of one run folder were sent, and what they used of it."""

    def variables(self, snapshot: str | None) -> Mapping[str, str]:
        """Returns the environment variables that the caller's program had set."""

    def store_result(self, attempt: AttemptFolder, spec: AttemptSpec, result: Result) -> Result:
        """Adds the code and inputs that the attempt used to its result, and writes that."""


class RunningCommand(Protocol):
    """One attempt of a task that is a command."""

    @property
    def argv(self) -> Sequence[str]: ...

    def follow(self) -> None:
        """Reads what the command has printed since the last round."""

    def finish(self) -> None:
        """Reads the rest."""

    def result(self) -> Result:
        """Returns the metrics of a command that has exited with 0."""


@dataclass(frozen=True)
class Parts:
    loader: str  # the module that loads a task in its process: see `core.trial.set_up.Loader`
    watcher: str  # the `module:function` that watches a process's memory from inside
    new_recorder: Callable[[AttemptFolder, MemoryLimits, float], Recorder]
    new_shipment: Callable[[RunFolder], Shipment]
    new_command: Callable[[RunFolder, Manifest, Job, AttemptFolder], RunningCommand]
    tracker_variables: Callable[[Sequence[str], TrialRef, AttemptFolder], Mapping[str, str]]

    @property
    def modules(self) -> tuple[str, ...]:
        """Names our modules that an attempt's process will need, and so can import while it waits."""
        return (self.loader, self.watcher.partition(":")[0], "foldrunner.api")  # the last is for the user's script
