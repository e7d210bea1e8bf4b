"""Recognises running out of memory, in an exception or in a log."""

from __future__ import annotations

import re

from foldrunner.store.records import Status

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
