"""Host memory of processes. Mapped files do not count on Linux: the kernel drops those pages when it must."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from dataclasses import dataclass


def _proc_sizes(pid: int | str, name: str) -> dict[str, int]:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            rows = [line.split() for line in file]
    except OSError:
        return {}
    return {row[0][:-1].decode(): int(row[1]) * 1024 for row in rows if len(row) == 3 and row[2] == b"kB"}


def own_resident_peak() -> list[int] | None:
    """This process's high-water mark, which no polling can miss, and how much is mapped files now."""
    sizes = _proc_sizes("self", "status")
    return [sizes["VmHWM"], sizes["RssFile"]] if {"VmHWM", "RssFile"} <= sizes.keys() else None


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
