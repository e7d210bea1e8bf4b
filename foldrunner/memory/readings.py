"""What the Python processes of an attempt tell the parent about their memory: readings, and what their looks found.

Readings go round a ring in a file, so that it stays small however long the attempt runs, and a process that is killed
has lost none. The parent, which is on the same host, takes them into the timeline and removes the files at the end.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Literal, NamedTuple

from foldrunner.core.store import files
from foldrunner.core.store.records import Status, figure_name, split_figure_name
from foldrunner.memory.timeline import Finding

LONGEST_PAUSE = 0.5  # in seconds, that steps go on without a reading

Clock = Literal["optimizer step", "backward pass", "batch", "report", "tick"]

_CLOCKS: tuple[Clock, ...] = ("optimizer step", "backward pass", "batch", "report", "tick")
_OF_A_CARD = ("allocated", "reserved", "peak_allocated")
# Its number from 1, the clock, the count, the time, a card, host memory, and that card's figures. Unknown is -1.
_RECORD = struct.Struct("<qqqdq4q")
_SLOTS = 2048


class Reading(NamedTuple):
    clock: Clock
    steps: int  # of that clock so far
    time: float
    figures: Mapping[str, int]


class ProcessFiles:
    """Those of one process."""

    def __init__(self, attempt: Path, pid: int) -> None:
        self._ring = attempt / f"readings-{pid}"
        self._looks = attempt / f"looks-{pid}.json"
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

    def write_looks(self, findings: Iterable[Finding], ended_by: Status | None = None) -> None:
        files.publish_json(self._looks, {"findings": list(map(asdict, findings)), "ended_by": ended_by}, durable=False)

    def findings(self) -> list[Finding]:
        return [Finding(**one) for one in files.read_json_if_sound(self._looks).get("findings", [])]

    def ended_by(self) -> Status | None:
        """Returns the kind of uncaught error that ended the process, if it has told of one."""
        status: Status | None = files.read_json_if_sound(self._looks).get("ended_by")
        return status

    def remove(self) -> None:
        for path in (self._ring, self._looks):
            with contextlib.suppress(OSError):
                path.unlink()


def watched_pids(attempt: Path) -> list[int]:
    try:
        names = os.listdir(attempt)
    except OSError:
        return []
    return [int(name.removeprefix("readings-")) for name in names if name.startswith("readings-")]
