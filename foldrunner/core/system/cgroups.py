"""What this process's control groups, v1 or v2, leave it of memory and CPUs.

Every ancestor counts: SLURM limits the job and the step, and not the group that the process is in.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
from pathlib import Path

from foldrunner.core.system.mounts import OWN_PROC, read_mounts

# Usage includes caches that the kernel gives up on demand. Shared memory is on neither list of file pages.
_RECLAIMABLE_V1 = ("total_active_file", "total_inactive_file")
_RECLAIMABLE_V2 = ("active_file", "inactive_file", "slab_reclaimable")


def memory_left(proc: Path = OWN_PROC) -> int | None:
    """Returns the room under the tightest limit. With no limit, v2 gives `None` and v1 a huge number."""
    amounts = []
    for group in _groups("memory", proc):
        with contextlib.suppress(OSError, ValueError):  # it sets no limit
            amounts.append(max(0, _memory_left_in(group)))
    return min(amounts, default=None)


def _memory_left_in(group: Path) -> int:
    lines = (group / "memory.stat").read_text().splitlines()
    stat = {name: int(size) for name, size in map(str.split, lines)}
    if (group / "memory.max").exists():
        limit, used = _number(group / "memory.max"), _number(group / "memory.current")
        return limit - used + sum(stat.get(name, 0) for name in _RECLAIMABLE_V2)
    limit, used = _number(group / "memory.limit_in_bytes"), _number(group / "memory.usage_in_bytes")
    limit = min(limit, stat.get("hierarchical_memory_limit", limit))  # of ancestors that a container hides
    return limit - used + sum(stat.get(name, 0) for name in _RECLAIMABLE_V1)


def cpu_quota(proc: Path = OWN_PROC) -> int | None:
    """Returns the tightest CPU quota, in whole CPUs."""
    quotas = []
    for group in _groups("cpu", proc):
        with contextlib.suppress(OSError, ValueError):  # it sets no quota
            if (group / "cpu.max").exists():
                quota, period = map(int, (group / "cpu.max").read_text().split())
            else:
                quota, period = _number(group / "cpu.cfs_quota_us"), _number(group / "cpu.cfs_period_us")
            if quota > 0:
                quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def _number(file: Path) -> int:
    return int(file.read_text())


@functools.cache
def _groups(controller: str, proc: Path) -> list[Path]:
    """Returns the folders of this process's group and of its ancestors, as far up as they are mounted."""
    try:
        lines = os.fsdecode((proc / "cgroup").read_bytes()).splitlines()
    except OSError:
        return []
    by_controller = {}
    for line in lines:
        _, controllers, path = line.split(":", 2)
        by_controller.update(dict.fromkeys(controllers.split(","), Path(path)))
    folders = []
    for mount in read_mounts(proc):
        member_of = None
        if mount.kind == "cgroup2":
            member_of = by_controller.get("")  # v2 names no controller
        elif mount.kind == "cgroup" and controller in mount.options:
            member_of = by_controller.get(controller)
        if member_of and member_of.is_relative_to(mount.root):
            inside = member_of.relative_to(mount.root)
            folders += [mount.point / group for group in (inside, *inside.parents)]
    return folders
