"""Chooses the series that speak for one kind of memory, each with the limit that applies to it.

Readings from inside a task are exact but see one process; those from outside see the whole tree, but not its steps.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from foldrunner.diagnosis.shape import FEWEST_READINGS, Growth, Shape
from foldrunner.options.units import MIB
from foldrunner.store.timeline import Bucket, Finding, MemoryKind, Series, Timeline

_TEARDOWN_SECONDS = 3.0
_NOISE = {"host": (32 * MIB, 0.05), "GPU": (16 * MIB, 0.02)}  # in bytes, and as a share of the floor


@dataclass(frozen=True)
class Gauge:
    label: str
    shape: Shape
    unit: Literal["step", "report", "second"]  # "report" where the steps given do not count upwards
    limit: int | None
    limit_name: str
    unseen_swing: int = 0  # what a step takes and gives back between two reports

    def length(self, growth: Growth) -> float:
        return growth.readings if self.unit == "report" else max(growth.last.first - growth.first.first, 1e-9)

    def room(self, growth: Growth) -> int | None:
        """How much further the floor can rise before the peaks reach the limit."""
        if self.limit is None:
            return None
        return max(0, self.limit - growth.end - max(growth.swing, self.unseen_swing))

    def share_of_room_used(self, growth: Growth) -> float:
        room = self.room(growth)
        return 0.0 if room is None else growth.rise / (growth.rise + room)


class Memory:
    """What a timeline holds on host memory, or on GPU memory."""

    def __init__(self, timeline: Timeline, kind: MemoryKind) -> None:
        self.kind = kind
        self.timeline = timeline
        on_gpu = kind == "GPU"
        self.budget = timeline.gpu_budget if on_gpu else timeline.ram_budget
        self.capacity = timeline.gpu_capacity if on_gpu else timeline.ram_capacity
        self.limit = self.budget or self.capacity
        capacity_name = "the card's size" if on_gpu else "the machine's free memory"
        self.limit_name = "the budget" if self.budget else capacity_name
        self.outside = _buckets(timeline.by_seconds.get("gpu" if on_gpu else "ram"))
        # At each report: what the reporting process read itself, and the latest reading of its whole tree.
        self._inside = _buckets(timeline.by_step.get("allocated" if on_gpu else "ram"))
        self._whole = _buckets(timeline.by_step.get("gpu" if on_gpu else "ram_tree"))

    @property
    def is_read(self) -> bool:
        return bool(self.outside or self._inside or self._whole)

    @property
    def findings(self) -> list[Finding]:
        return [finding for finding in self.timeline.findings if finding.memory == self.kind]

    @property
    def seconds(self) -> float:
        return self.outside[-1].last - self.outside[0].first if self.outside else 0.0

    @cached_property
    def peak(self) -> int:
        reserved = _buckets(self.timeline.by_step.get("reserved")) if self.kind == "GPU" else ()
        return max((bucket.high for bucket in (*self.outside, *self._inside, *self._whole, *reserved)), default=0)

    def noise(self, gauge: Gauge) -> float:
        size, share = _NOISE[self.kind]
        return max(size, share * gauge.shape.floors[gauge.shape.warm])

    def allocator(self, name: str) -> Shape | None:
        buckets = _buckets(self.timeline.by_step.get(name)) if self.kind == "GPU" else ()
        return Shape(buckets) if len(buckets) >= FEWEST_READINGS else None

    @cached_property
    def gauges(self) -> list[Gauge]:
        """Those with enough readings, the most telling first."""
        gauges = []
        label = f"{self.kind} memory"
        if len(self._inside) >= FEWEST_READINGS:
            gauges.append(self._inside_gauge())
            if self._allocator_explains_the_rest():
                return gauges
            label += " outside torch's allocator" if self.kind == "GPU" else " of all the trial's processes"
        if len(self._whole) >= FEWEST_READINGS:
            gauges.append(Gauge(label, Shape(self._whole), _unit(self._whole), self.limit, self.limit_name))
        if len(self._training) >= FEWEST_READINGS:
            gauges.append(Gauge(label, Shape(self._training), "second", self.limit, self.limit_name))
        return gauges

    @cached_property
    def _training(self) -> Sequence[Bucket]:
        """The outside readings, without the start-up before the first report and the fall as the process ends."""
        buckets = self.outside
        if len(buckets) < FEWEST_READINGS:
            return ()
        start = bisect.bisect_left(buckets, self.timeline.first_step_seconds or 0, key=lambda bucket: bucket.first)
        ending = bisect.bisect_left(buckets, buckets[-1].last - _TEARDOWN_SECONDS, key=lambda bucket: bucket.last)
        last = max(range(min(ending, len(buckets) - 2), len(buckets)), key=lambda index: (buckets[index].low, index))
        return buckets[start : last + 1]

    def _inside_gauge(self) -> Gauge:
        shape, unit = Shape(self._inside), _unit(self._inside)
        if self.kind == "host":
            # Loader workers and the passing needs of a step show only from outside.
            unseen = _usual_excess(self._whole, self._inside)
            return Gauge("host memory", shape, unit, self.limit, self.limit_name, unseen)
        # A high-water mark that has stopped moving dates from start-up, and says nothing of a step today.
        peaks = self.allocator("peak_allocated")
        unseen = _usual_excess(peaks.buckets, self._inside) if peaks and peaks.record_since(0.75) else 0
        cap = self.timeline.allocator_cap
        limit, name = (cap, "torch's share of the budget") if cap else (self.limit, self.limit_name)
        return Gauge("GPU memory allocated by torch", shape, unit, limit, name, unseen)

    def _allocator_explains_the_rest(self) -> bool:
        reserved = self.allocator("reserved")
        whole = self._whole if len(self._whole) >= FEWEST_READINGS else self._training
        if not (reserved and whole):
            return False
        rise = Shape(whole).rise_since(0)
        return rise > 0 and reserved.record_since(0) >= rise / 2


def count_reports(timeline: Timeline) -> int:
    return max((sum(bucket.count for bucket in series.buckets) for series in timeline.by_step.values()), default=0)


def _buckets(series: Series | None) -> Sequence[Bucket]:
    return series.buckets if series else ()


def _usual_excess(upper: Sequence[Bucket], lower: Sequence[Bucket]) -> int:
    """A median over the later half, so that one spike does not pass for what every step needs."""
    pairs = zip(reversed(upper), reversed(lower[len(lower) // 2 :]), strict=False)
    excess = sorted(above.high - below.low for above, below in pairs)
    return max(0, excess[len(excess) // 2]) if excess else 0


def _unit(buckets: Sequence[Bucket]) -> Literal["step", "report"]:
    in_order = all(earlier.first <= earlier.last <= later.first for earlier, later in itertools.pairwise(buckets))
    return "step" if in_order and buckets[len(buckets) * 3 // 4].first < buckets[-1].last else "report"
