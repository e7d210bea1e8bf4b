"""Reads the end of a log, at a cost that does not grow with the log, and tells from its lines why a trial failed."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from foldrunner.core.options.safe_text import printable
from foldrunner.core.store.records import Status

_BLOCK_BYTES = 2**20
_OVERLAP_BYTES = 64 * 1024


def last_lines(path: Path, count: int, width: int | None = 400) -> list[str]:
    """Returns the last lines as a terminal would have left them: a progress bar counts once."""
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
    """Yields whole lines, last block first. Blocks overlap, so a match over a few lines is whole in one of them."""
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


_GPU = re.compile(
    r"CUDA out of memory|CUDA error: out of memory|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY"
    r"|CU(?:BLAS|DNN|SOLVER|SPARSE)_STATUS_(?:\w+_)?ALLOC(?:ATION)?_FAILED|CUFFT_ALLOC_FAILED"
    r"|\b(?:torch|cupy)[.\w]*\.OutOfMemoryError"
    # On a MIG slice or a Jetson, torch fails as it asks NVML for the figures of its out-of-memory message.
    r"|NVML_SUCCESS == .*INTERNAL ASSERT FAILED at .*CUDACachingAllocator"
)
# These also come from an old card or a mismatched library, so they count only after the allocator has refused memory.
_GPU_AFTER_REFUSAL = re.compile(
    r"unable to find an engine|Unable to find a valid cuDNN algorithm|CUDNN_STATUS_NOT_SUPPORTED"
    r"|CUBLAS_STATUS_NOT_INITIALIZED"
)
_NEEDS_A_TERMINAL = re.compile(
    r"EOF when reading a line|\bBdbQuit\b|Quitting pdb|\bdo_EOF\b|\bgetpass\.py\b|/dev/tty\b"
    r"|Inappropriate ioctl for device|(?i:\bnot a (?:tty|terminal)\b|\bno-tty\b)|^Aborted!$|click\.exceptions\.Abort",
    re.MULTILINE,
)
_HOST = re.compile(
    r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|\b_?(?:Array)?MemoryError\b|std::bad_alloc"
    r"|\[Errno 12\] Cannot allocate memory|\[WinError 1455\]|shared file mapping.*<1455>"
)


def memory_failure(text: str, allocator_refused: bool = False) -> Status | None:
    if _GPU.search(text) or (allocator_refused and _GPU_AFTER_REFUSAL.search(text)):
        return "gpu_oom"
    return "ram_oom" if _HOST.search(text) else None


def with_remedy(error: str, output: str) -> str:
    """Adds what a failure has to do with running as a trial, from the end of the trial's `output`."""
    if _NEEDS_A_TERMINAL.search(output):
        remedy = "It asked for a terminal or for input, and a trial has neither. Remove the prompt or breakpoint."
    elif re.search("EADDRINUSE|[Aa]ddress already in use|WinError 10048", output):
        remedy = "Trials that run at once cannot share a fixed port. Use the variable MASTER_PORT, which is their own."
    else:
        return error
    first, newline, rest = error.partition("\n")  # tables show only the first line
    return f"{first.rstrip('.: ')}. {remedy}{newline}{rest}"
