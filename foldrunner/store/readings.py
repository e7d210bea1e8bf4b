"""What the Python processes of an attempt tell the parent about their memory: readings, and what their looks found.

Readings go round a ring in a file, so that it stays small however long the attempt runs, and a process that is killed
has lost none. The parent, which is on the same host, takes them into the timeline and removes the files at the end.
"""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Literal, NamedTuple

from foldrunner.store import files
from foldrunner.store.records import Status
from foldrunner.store.timeline import Finding

DIAGNOSE_VARIABLE = "FOLDRUNNER_DIAGNOSE"  # the folder of a command that is watched, and is no trial
CAP_VARIABLE = "FOLDRUNNER_ALLOCATOR_CAP"  # set for such a command where there are cards: bytes, or 0 for no cap
LONGEST_PAUSE = 0.5  # in seconds, that steps go on without a reading

Clock = Literal["optimizer step", "backward pass", "batch", "report", "tick"]

_CLOCKS: tuple[Clock, ...] = ("optimizer step", "backward pass", "batch", "report", "tick")
_FIGURES = ("ram", "allocated", "reserved", "peak_allocated")
_RECORD = struct.Struct("<qqqd4q")  # its number from 1, the clock, the count, the time, and the figures or -1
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
        if self._descriptor is None:
            self._descriptor = os.open(self._ring, os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o666)
        if self._count % _SLOTS == 0:
            os.lseek(self._descriptor, 0, os.SEEK_SET)
        figures = [reading.figures.get(name, -1) for name in _FIGURES]
        record = _RECORD.pack(self._count + 1, _CLOCKS.index(reading.clock), reading.steps, reading.time, *figures)
        os.write(self._descriptor, record)
        self._count += 1

    def new_readings(self) -> Iterator[Reading]:
        try:
            content = self._ring.read_bytes()
        except OSError:
            return
        whole = content[: len(content) - len(content) % _RECORD.size]
        fresh = [record for record in _RECORD.iter_unpack(whole) if record[0] > self._count]
        for number, clock, steps, time, *values in sorted(fresh):
            self._count = number
            figures = {name: value for name, value in zip(_FIGURES, values, strict=True) if value >= 0}
            yield Reading(_CLOCKS[clock], steps, time, figures)

    def write_looks(self, findings: Iterable[Finding], ran_out: Status | None = None) -> None:
        files.publish_json(self._looks, {"findings": list(map(asdict, findings)), "ran_out": ran_out}, durable=False)

    def findings(self) -> list[Finding]:
        return [Finding(**one) for one in files.read_json_if_sound(self._looks).get("findings", [])]

    def ran_out(self) -> Status | None:
        """If the process ended by an out-of-memory error."""
        status: Status | None = files.read_json_if_sound(self._looks).get("ran_out")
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
