"""What an exception, or a line of a log, says about how an attempt failed."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import os
import re
import sys
import traceback
from typing import TYPE_CHECKING

from foldrunner.errors import FoldrunnerError, suggest
from foldrunner.store.records import Result, Status
from foldrunner.worker.allocator import allocator
from foldrunner.worker.hooks import chdir, environ, first_imports, imports, steps
from foldrunner.worker.metrics import MetricError

if TYPE_CHECKING:
    from foldrunner.worker.trial import Trial

_MAX_ERROR_CHARACTERS = 2000
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_MACHINERY = (
    *(os.path.join(_PACKAGE, part, "") for part in ("worker", "integrations")),
    *(os.path.join(_PACKAGE, "options", "public_api.py"), "<frozen importlib.", importlib.__file__),
)
_HOOKS = tuple(
    str(hook.__file__) for hook in (chdir, environ, first_imports, imports, steps)
)  # they raise nothing of their own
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
    r"EOF when reading a line|\bBdbQuit\b|\bgetpass\.py\b|Inappropriate ioctl for device|/dev/tty\b"
    r"|(?i:\bnot a (?:tty|terminal)\b|\bno-tty\b)|^Aborted!$|click\.exceptions\.Abort",
    re.MULTILINE,
)
_HOST = re.compile(
    r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|\b_?(?:Array)?MemoryError\b|std::bad_alloc"
    r"|\[Errno 12\] Cannot allocate memory"
)


def memory_failure(text: str, allocator_refused: bool = False) -> Status | None:
    if _GPU.search(text) or (allocator_refused and _GPU_AFTER_REFUSAL.search(text)):
        return "gpu_oom"
    return "ram_oom" if _HOST.search(text) else None


def memory_failure_of(error: BaseException) -> Status | None:
    """Returns the kind of memory that ran out, if that is what this exception or its cause says."""
    lines = traceback.format_exception_only(error)
    if error.__cause__:
        lines += traceback.format_exception_only(error.__cause__)
    return memory_failure("".join(lines), any(card.refusals for card in allocator.read_cards()))


def with_remedy(error: str, output: str) -> str:
    """Adds what a failure has to do with running as a trial, from the end of the trial's `output`."""
    if _NEEDS_A_TERMINAL.search(output):
        remedy = "It asked for a terminal or for input, and a trial has neither. Remove the prompt or breakpoint."
    elif re.search("EADDRINUSE|[Aa]ddress already in use", output):
        remedy = "Trials that run at once cannot share a fixed port. Use the one in $MASTER_PORT, which is their own."
    else:
        return error
    first, newline, rest = error.partition("\n")  # tables show only the first line
    return f"{first.rstrip('.: ')}. {remedy}{newline}{rest}"


def failed_by(error: BaseException, trial: Trial) -> Result:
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
    if remedy := _misread_parameter(error, trial, shown.stack[-1].line if shown.stack else None):
        text = f"{type(error).__name__}: {error}. {remedy}"
    return Result(memory_failure_of(error) or "error", error=text[:_MAX_ERROR_CHARACTERS])


def _misread_parameter(error: BaseException, trial: Trial, line: str | None) -> str | None:
    if type(getattr(trial, "params", None)) is not dict:  # the task may have replaced it
        return None
    if isinstance(error, AttributeError) and error.obj is trial and error.name in trial.params:
        return f"Write trial.params[{error.name!r}]."
    if isinstance(error, AttributeError) and error.obj is trial.params and error.name in trial.params:
        return f"Write params[{error.name!r}]."
    key = error.args[0] if isinstance(error, KeyError) and error.args else None
    is_looked_up = isinstance(key, str) and re.search(rf"trial\.params\[.{re.escape(key)}.\]", line or "")
    if is_looked_up and key not in trial.params:
        return f"The trial has no such parameter. {suggest(key, trial.params)}"
    return None


def _telling_frames(frames: list[traceback.FrameSummary], is_deliberate: bool) -> list[traceback.FrameSummary]:
    """From the user's first frame on. Ours stay only where they may show a fault of ours."""
    return [
        frame
        for frame in itertools.dropwhile(lambda frame: frame.filename.startswith(_MACHINERY), frames)
        if not frame.filename.startswith(_MACHINERY if is_deliberate else _HOOKS)
    ]
