"""What an exception, or a line of a log, says about how an attempt failed."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import os
import re
import sys
import traceback

from foldrunner.errors import FoldrunnerError
from foldrunner.store.records import Result, Status
from foldrunner.worker.metrics import MetricError

_MAX_ERROR_CHARACTERS = 2000
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_MACHINERY = (
    *(os.path.join(_PACKAGE, part, "") for part in ("worker", "integrations")),
    *(os.path.join(_PACKAGE, "boundary.py"), "<frozen importlib.", importlib.__file__),
)
_GPU = re.compile(
    r"CUDA out of memory|CUDA error: out of memory|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY"
    r"|CU(?:BLAS|DNN|SOLVER|SPARSE)_STATUS_(?:\w+_)?ALLOC(?:ATION)?_FAILED|CUFFT_ALLOC_FAILED"
    r"|\b(?:torch|cupy)[.\w]*\.OutOfMemoryError"
)
_HOST = re.compile(
    r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|\b_?(?:Array)?MemoryError\b|std::bad_alloc"
    r"|\[Errno 12\] Cannot allocate memory"
)


def memory_failure(text: str) -> Status | None:
    if _GPU.search(text):
        return "gpu_oom"
    return "ram_oom" if _HOST.search(text) else None


def failed_by(error: BaseException) -> Result:
    """Also prints the traceback to the log."""
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = _telling_frames(shown.stack, is_deliberate=isinstance(error, FoldrunnerError))
    with contextlib.suppress(OSError, ValueError):  # the log's disk may be full, or stderr closed
        print(*shown.format(), sep="", end="", file=sys.stderr)
    if isinstance(error, SystemExit):
        return Result("error", error=f"the task called sys.exit({error.code!r}) instead of returning")
    if isinstance(error, MetricError):
        return Result("error", error=str(error))
    text = "".join(shown.format_exception_only()).strip()
    wrapped = "".join(traceback.format_exception_only(error.__cause__)) if error.__cause__ else ""
    return Result(memory_failure(text + wrapped) or "error", error=text[:_MAX_ERROR_CHARACTERS])


def _telling_frames(frames: list[traceback.FrameSummary], is_deliberate: bool) -> list[traceback.FrameSummary]:
    """From the user's first frame on. Ours stay only where they may show a fault of ours."""
    return [
        frame
        for frame in itertools.dropwhile(lambda frame: frame.filename.startswith(_MACHINERY), frames)
        if not (frame.filename.startswith(_MACHINERY) and (is_deliberate or frame.name == "noting_import"))
    ]
