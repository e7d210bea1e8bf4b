"""Reading the end of a log, at a cost that does not grow with the log."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from foldrunner.safe_text import printable

_BLOCK_BYTES = 2**20
_OVERLAP_BYTES = 64 * 1024


def last_lines(path: Path, count: int, width: int | None = 400) -> list[str]:
    """The last lines as a terminal would have left them: a progress bar counts once."""
    tail_bytes = max(_OVERLAP_BYTES, count * 1024)
    try:
        with open(path, "rb") as file:
            length = file.seek(0, os.SEEK_END)
            file.seek(max(0, length - tail_bytes))
            text = printable(file.read(tail_bytes).decode(errors="replace"))
    except OSError:
        return []
    lines = [line.rstrip().rpartition("\r")[2][:width] for line in text.rstrip().split("\n")]
    return lines[-count:] if text.strip() else []


def blocks_from_end(path: Path, size: int = _BLOCK_BYTES) -> Iterator[str]:
    """Whole lines, last block first. Blocks overlap, so a match over a few lines is whole in one of them."""
    with open(path, "rb") as file:
        end = length = file.seek(0, os.SEEK_END)
        while end > 0:
            start = max(0, end - size)
            file.seek(max(0, start - _OVERLAP_BYTES))
            block = file.read(end - file.tell()).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if end < length:
                block = block[: block.rfind(b"\n") + 1]
            if start > _OVERLAP_BYTES:
                block = block[block.find(b"\n") + 1 :]
            yield printable(block.decode(errors="replace"))
            end = start
