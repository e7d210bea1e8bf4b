"""Stores an attempt's memory over time, in a size that does not depend on how long it ran."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from foldrunner.core.store import files
from foldrunner.core.store.attempts import DAMAGE, AttemptFolder
from foldrunner.core.store.records import split_figure_name
from foldrunner.memory.readings import Finding

MOST_BUCKETS = 256  # even, since they merge in pairs
_AXES = ("by_seconds", "by_step", "by_own_step", "since_step")
_OF_A_CARD = ("gpu", "gpu_others", "allocated", "reserved", "peak_allocated")


@dataclass
class Bucket:
    """Sums up consecutive readings. `first` and `last` are their positions; `low` and `high` are in bytes."""

    first: float
    last: float
    count: int
    low: int
    high: int

    def absorb(self, later: Bucket) -> None:
        self.last, self.count = later.last, self.count + later.count
        self.low, self.high = min(self.low, later.low), max(self.high, later.high)


@dataclass
class Series:
    """Keeps one figure. Buckets merge in pairs as it grows, which keeps the lows and peaks that a mean would lose."""

    buckets: list[Bucket] = field(default_factory=list)

    def add(self, position: float, value: int) -> None:
        buckets, reading = self.buckets, Bucket(position, position, 1, value, value)
        if len(buckets) > 1 and buckets[-1].count < buckets[0].count:
            buckets[-1].absorb(reading)
            return
        if len(buckets) == MOST_BUCKETS:
            for earlier, later in zip(buckets[::2], buckets[1::2], strict=True):
                earlier.absorb(later)
            del buckets[1::2]
        buckets.append(reading)


@dataclass
class Timeline:
    """Holds an attempt's series, limits and findings. Its fields are the keys of timeline.json.

    A figure that could not be read has no series. Each card has GPU figures of its own, named by `figure_name`.

    `by_seconds` is read from outside, about ten times a second, for the whole process tree:
        gpu         on one card
        gpu_others  what everything else holds on that card
        ram         host memory
    `by_step` is read inside at each `report()`:
        allocated, reserved   torch's CUDA allocator
        peak_allocated        its high-water mark so far
        gpu                   the latest outside reading at the time
        ram                   host memory of the reporting process
        ram_tree              the latest outside reading at the time
    `by_own_step` has the same figures at the steps that the process found by itself, which `own_unit` names.
    `since_step` has them by seconds, since the last step or the start, and not during imports.
    """

    by_seconds: dict[str, Series] = field(default_factory=dict)
    by_step: dict[str, Series] = field(default_factory=dict)
    gpu_budget: int | None = None
    allocator_cap: int | None = None
    gpu_capacity: int | None = None
    ram_budget: int | None = None
    ram_capacity: int | None = None  # what the machine had available when the attempt began
    first_step_seconds: float | None = None
    findings: list[Finding] = field(default_factory=list)
    ram_left: int | None = None  # what the machine had available once the attempt had run out of host memory
    by_own_step: dict[str, Series] = field(default_factory=dict)
    own_unit: str | None = None  # "optimizer step", "backward pass" or "batch"
    since_step: dict[str, Series] = field(default_factory=dict)
    last_read_inside: float | None = None  # in seconds
    ram_of_others: int | None = None  # the most that was held at once by all its processes but the largest
    is_of_a_trial: bool = True  # and not of an isolated call or `foldrunner diagnose`
    card: int | None = None  # that it speaks of, where an attempt has used several

    def cards(self) -> list[int]:
        names = [split_figure_name(name) for axis in _AXES for name in getattr(self, axis)]
        return sorted({card for figure, card in names if figure in _OF_A_CARD})

    def of_card(self, card: int) -> Timeline:
        """Returns the host's series and those of one card, under their plain names."""
        axes: dict[str, Any] = {axis: {} for axis in _AXES}
        for axis in _AXES:
            for name, series in getattr(self, axis).items():
                figure, number = split_figure_name(name)
                if number == card or figure not in _OF_A_CARD:
                    axes[axis][figure] = series
        return replace(self, **axes)

    def add_outside(self, seconds: float, figures: Mapping[str, int | None]) -> None:
        _add(self.by_seconds, round(seconds, 2), figures)

    def add_step(self, step: float, figures: Mapping[str, int | None]) -> None:
        _add(self.by_step, step, figures)

    def add_own_step(self, step: int, figures: Mapping[str, int | None]) -> None:
        _add(self.by_own_step, step, figures)

    def add_tick(self, seconds: float, figures: Mapping[str, int | None]) -> None:
        _add(self.since_step, seconds, figures)

    def copy(self) -> Timeline:
        return replace(self, **{axis: _copy(getattr(self, axis)) for axis in _AXES})  # type: ignore[arg-type]

    def to_json(self) -> dict[str, Any]:
        stored = {**vars(self), "findings": [asdict(finding) for finding in self.findings]}
        for axis in _AXES:
            stored[axis] = {
                name: [[*vars(one).values()] for one in series.buckets] for name, series in stored[axis].items()
            }
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Timeline:
        values = {name: stored[name] for name in vars(cls()).keys() & stored.keys()}
        for axis in stored.keys() & _AXES:
            values[axis] = {name: Series([Bucket(*row) for row in rows]) for name, rows in stored[axis].items()}
        values["findings"] = [_finding(one) for one in stored["findings"]]
        return cls(**values)


def _finding(stored: dict[str, Any]) -> Finding:
    return Finding(**{name: value for name, value in stored.items() if name != "step"})  # older folders have that key


def _copy(axis: dict[str, Series]) -> dict[str, Series]:
    return {name: Series([Bucket(**vars(bucket)) for bucket in series.buckets]) for name, series in axis.items()}


def _add(axis: dict[str, Series], position: float, figures: Mapping[str, int | None]) -> None:
    for name, value in figures.items():
        if value is not None:
            axis.setdefault(name, Series()).add(position, value)


def write_timeline(attempt: AttemptFolder, timeline: Timeline) -> None:
    files.publish_json(attempt.path / "timeline.json", timeline.to_json(), durable=False)


def read_timeline(attempt: AttemptFolder) -> Timeline | None:
    with contextlib.suppress(*DAMAGE):
        return Timeline.from_json(files.read_json_if_sound(attempt.path / "timeline.json"))
    return None
