"""Carries a process's readings of its own memory, and its findings, to the parent, and spaces those readings.

Readings go round a ring in a file, so that it stays small however long the attempt runs, and a process that is killed
has lost none. The parent, which is on the same host, takes them into the timeline and removes the files at the end.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import random
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from foldrunner.core.options import MIB
from foldrunner.core.store import files
from foldrunner.core.store.records import Status, figure_name, split_figure_name

# The values of `Finding.when`, spelt as timeline.json stores them.
AT_STEPS = "steps"  # growth from step to step
SINCE_LAST_STEP = "stretch"  # growth since the last step, or with no steps at all
BETWEEN_EARLIER_STEPS = "past"  # growth between two steps that are over

MemoryKind = Literal["host", "GPU"]
Clock = Literal["optimizer step", "backward pass", "batch", "report", "tick", "start-up"]

_CLOCKS: tuple[Clock, ...] = get_args(Clock)
_OF_A_CARD = ("allocated", "reserved", "peak_allocated")
# Its number from 1, the clock, the count, the time, a card, host memory, and that card's figures. Unknown is -1.
_RECORD = struct.Struct("<qqqdq4q")
_SLOTS = 2048

_STEPS_ALWAYS_READ = 32
_LONGEST_GAP = 256  # in steps, until the run is so long that its square root is more
_RISE_PER_READING = 8 * MIB


class Reading(NamedTuple):
    clock: Clock
    steps: int  # of that clock so far
    time: float
    figures: Mapping[str, int]


def totals(figures: Mapping[str, int]) -> dict[str, int]:
    """Adds up each figure over the cards, since a variable's size is that of its tensors on all of them."""
    sums: Counter[str] = Counter()
    for name, size in figures.items():
        sums[split_figure_name(name)[0]] += size
    return dict(sums)


@dataclass(frozen=True)
class Finding:
    """Says what an inspection found to be holding memory. `text` is a sentence for the user.

    `kind` is one of:
        holder    a variable that grows
        bounded   one that grows, and will drop old items once it is full. `size` is what it will then hold
        figures   pyplot's list of open figures
        cycle     an `itertools.cycle`
        views     a variable whose tensors are small views of large ones
        stray     tensors that no variable leads to
        registered  objects of the user's classes that no variable leads to
        graph     a variable whose autograd graph grows
        threads, child processes   that are started and do not end
        profiler  one of torch's is recording
        garbage   what a collection freed
        unheld    no variable grew
        native    nor did anything else that Python can see
        heap      the C library keeps what has been freed
        loading   a dataset, a model or an optimizer's state was being built
        pass      one forward pass was under way
        largest   the biggest variable
    """

    kind: str
    text: str
    size: int
    memory: MemoryKind = "host"
    when: str = AT_STEPS


class ProcessFiles:
    """Writes the two files of one process, or reads them in the parent."""

    def __init__(self, attempt: Path, pid: int) -> None:
        self._ring = attempt / f"readings-{pid}"
        self._findings = attempt / f"findings-{pid}.json"
        self._descriptor: int | None = None
        self._count = 0  # of readings written, or read

    def append(self, reading: Reading) -> None:
        """Writes a record for each card."""
        if self._descriptor is None:
            self._descriptor = os.open(self._ring, os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666)
        when, ram = (_CLOCKS.index(reading.clock), reading.steps, reading.time), reading.figures.get("ram", -1)
        cards = {split_figure_name(name)[1] for name in reading.figures if name != "ram"}
        for card in cards or [0]:
            if self._count % _SLOTS == 0:
                os.lseek(self._descriptor, 0, os.SEEK_SET)
            figures = [reading.figures.get(figure_name(name, card), -1) for name in _OF_A_CARD]
            os.write(self._descriptor, _RECORD.pack(self._count + 1, *when, card, ram, *figures))
            self._count += 1

    def new_readings(self) -> Iterator[Reading]:
        try:
            content = self._ring.read_bytes()
        except OSError:
            return
        whole = content[: len(content) - len(content) % _RECORD.size]
        fresh = sorted(record for record in _RECORD.iter_unpack(whole) if record[0] > self._count)
        for (clock, steps, time), records in itertools.groupby(fresh, key=lambda record: record[1:4]):
            figures = {}
            for number, _, _, _, card, ram, *values in records:
                self._count, figures["ram"] = number, ram
                figures.update(zip([figure_name(name, card) for name in _OF_A_CARD], values, strict=True))
            yield Reading(_CLOCKS[clock], steps, time, {name: size for name, size in figures.items() if size >= 0})

    def write_findings(self, findings: Iterable[Finding], ended_by: Status | None = None) -> None:
        files.publish_json(
            self._findings, {"findings": list(map(asdict, findings)), "ended_by": ended_by}, durable=False
        )

    def findings(self) -> list[Finding]:
        return [Finding(**one) for one in files.read_json_if_sound(self._findings).get("findings", [])]

    def ended_by(self) -> Status | None:
        """Returns the kind of uncaught error that ended the process, if it has told of one."""
        status: Status | None = files.read_json_if_sound(self._findings).get("ended_by")
        return status

    def remove(self) -> None:
        for path in (self._ring, self._findings):
            with contextlib.suppress(OSError):
                path.unlink()


def watched_pids(attempt: Path) -> list[int]:
    return [int(path.name.removeprefix("readings-")) for path in attempt.glob("readings-*")]


class StepPace:
    """Spaces readings by steps and by growth, never by time, so that a busy machine reads the same steps.

    Quick steps cannot pay for a reading each. The gaps are irregular, as a regular one would beat against the length
    of an epoch, and draw a sawtooth as a long rise.
    """

    def __init__(self) -> None:
        self._count = 0
        self._highest = 0
        self._gaps = random.Random(0)

    def next_count(self, count: int, held: int) -> int:
        """Takes the reading at step `count`, and returns the step at which the next is due."""
        steps, rise = count - self._count, held - self._highest
        self._count, self._highest = count, max(self._highest, held)
        if count < _STEPS_ALWAYS_READ:
            return count + 1
        gap = self._gaps.randint(1, max(math.isqrt(count), min(count // 12, _LONGEST_GAP)))
        if rise > 0:
            gap = min(gap, max(1, steps * _RISE_PER_READING // rise))
        return count + gap
