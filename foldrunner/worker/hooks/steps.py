"""Tells of each optimizer step and each batch of a `DataLoader`, so that a loop need not report its steps."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def on_each_optimizer_step(torch: Any, note: Callable[[], object]) -> None:
    """A step that `torch.compile` traces is not told of: a call would break its graph, and might change its result."""
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    is_compiling = _compiling_test(torch)
    has_begun = False  # both hooks fire twice for an optimizer whose step calls another's

    def before(*_: Any) -> None:
        nonlocal has_begun
        if not is_compiling():
            has_begun = True

    def after(*_: Any) -> None:
        nonlocal has_begun
        if not is_compiling() and has_begun:
            has_begun = False
            note()

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)


def on_each_batch(torch: Any, note: Callable[[], object]) -> None:
    iterator, is_compiling = torch.utils.data.dataloader._BaseDataLoaderIter, _compiling_test(torch)
    plain_next = iterator.__next__

    @functools.wraps(plain_next)
    def next_batch(self: Any) -> Any:
        batch = plain_next(self)
        if not is_compiling():
            note()
        return batch

    iterator.__next__ = next_batch


def _compiling_test(torch: Any) -> Callable[[], bool]:
    test: Callable[[], bool] = getattr(torch.compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling
    return test
