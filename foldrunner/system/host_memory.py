"""Host memory of processes. Mapped files do not count on Linux: the kernel drops those pages when it must."""

from __future__ import annotations

import contextlib
import mmap
import re
from collections.abc import Collection
from dataclasses import dataclass

from foldrunner.system import cgroups

_SIZES = re.compile(rb"\n(VmHWM|RssAnon|RssFile|RssShmem|Pss_Anon|Pss_Shmem):\s*(\d+) kB")


def _proc_sizes(pid: int | str, name: str) -> dict[str, int]:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return {key.decode(): int(size) * 1024 for key, size in _SIZES.findall(file.read(16384))}
    except OSError:
        return {}


def own_resident_peak() -> list[int] | None:
    """This process's high-water mark, which no polling can miss, and how much is mapped files now."""
    sizes = _proc_sizes("self", "status")
    return [sizes["VmHWM"], sizes["RssFile"]] if {"VmHWM", "RssFile"} <= sizes.keys() else None


def own_bytes() -> int | None:
    """Cheap enough for every training step."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            _, resident, shared, *_ = file.read(256).split()
    except OSError:
        return None
    return (int(resident) - int(shared)) * mmap.PAGESIZE


def total_bytes() -> int:
    import psutil

    return int(psutil.virtual_memory().total)


def spare_bytes() -> int:
    """What the whole machine has to spare."""
    import psutil

    return int(psutil.virtual_memory().available)


def available_bytes() -> int:
    """What the machine has to spare, or what this job or container has left if that is less."""
    left = cgroups.memory_left()
    return spare_bytes() if left is None else min(left, spare_bytes())


def kills_by_the_system() -> int:
    """How many processes the kernel has killed for memory since it started."""
    with contextlib.suppress(OSError), open("/proc/vmstat") as file:
        return next((int(line.split()[1]) for line in file if line.startswith("oom_kill ")), 0)
    return 0


@dataclass(frozen=True)
class QuickReading:
    at_most: int  # counts a page once for each process that shares it; exact for one process
    mapped_files: int


def quick_reading(pids: Collection[int]) -> QuickReading:
    held = mapped = 0
    for pid in pids:
        sizes = _proc_sizes(pid, "status")
        if "RssAnon" in sizes:
            held += sizes["RssAnon"] + sizes.get("RssShmem", 0)
            mapped = max(mapped, sizes.get("RssFile", 0))
        else:
            held += _from_psutil(pid, exact=False)
    return QuickReading(held, mapped)


def exact_bytes(pids: Collection[int]) -> int:
    """Counts a shared page once. The kernel walks every page for this, so it is slow on a large tree."""
    total = 0
    for pid in pids:
        sizes = _proc_sizes(pid, "smaps_rollup")
        if "Pss_Anon" in sizes:
            total += sizes["Pss_Anon"] + sizes["Pss_Shmem"]
        else:
            total += _from_psutil(pid, exact=True)
    return total


def _from_psutil(pid: int, *, exact: bool) -> int:
    import psutil

    process = None
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if exact:
            info = process.memory_full_info()
            return int(getattr(info, "pss", info.uss))
    with contextlib.suppress(psutil.Error):
        return int(process.memory_info().rss) if process else 0
    return 0
