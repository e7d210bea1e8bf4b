"""Counts the out-of-memory errors that torch raises in Python, where a loop may catch them and skip a batch.

The allocator's own count is no measure of that. It includes what cuDNN catches as it tries out algorithms, and
cudaMallocAsync does not keep it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def on_each_instance(kind: type[BaseException], note: Callable[[], object]) -> None:
    plain_init = kind.__init__

    @functools.wraps(plain_init)
    def init(self: BaseException, /, *arguments: Any, **keywords: Any) -> None:
        plain_init(self, *arguments, **keywords)
        note()

    kind.__init__ = init  # type: ignore[method-assign, assignment]
