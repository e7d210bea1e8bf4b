"""The mounted file systems, as Linux lists them. Other systems have none here.

They say where the control groups are, and whether a lock on a run folder reaches other hosts.
"""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

OWN_PROC = Path("/proc/self")


@dataclass(frozen=True)
class Mount:
    point: Path
    root: Path  # the folder of the file system that shows at `point`
    kind: str
    options: frozenset[str]


def read_mounts(proc: Path = OWN_PROC) -> list[Mount]:
    """Returns the mounts in the order of mounting, so a later one hides an earlier one at the same point."""
    try:
        lines = os.fsdecode((proc / "mountinfo").read_bytes()).rstrip("\n").split("\n")
    except OSError:
        return []
    mounts = []
    for line in lines:
        fields = line.split(" ")
        kind, _, options = fields[fields.index("-") + 1 :][:3]
        mounts.append(Mount(_path(fields[4]), _path(fields[3]), kind, frozenset(options.split(","))))
    return mounts


def _path(escaped: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), escaped))


def mount_of(path: Path, proc: Path = OWN_PROC) -> Mount | None:
    real = path.resolve()
    above = [mount for mount in read_mounts(proc) if real.is_relative_to(mount.point)]
    return max(reversed(above), key=lambda mount: len(mount.point.parts), default=None)
