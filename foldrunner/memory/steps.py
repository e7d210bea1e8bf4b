"""Tells of each optimizer step, backward pass and `DataLoader` batch, so that a loop need not report its steps."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from foldrunner.core.trial.imports import when_imported


def on_each_optimizer_step(torch: Any, note: Callable[[], object], at_first: Callable[[], object]) -> None:
    """A step that `torch.compile` traces is not told of: a call would break its graph, and might change its result."""
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    is_compiling = _compiling_test(torch)
    is_first = True
    has_begun = False  # both hooks fire twice for an optimizer whose step calls another's

    def before(*_: Any) -> None:
        nonlocal has_begun
        if not is_compiling():
            has_begun = True

    def after(*_: Any) -> None:
        nonlocal has_begun, is_first
        if not is_compiling() and has_begun:
            has_begun = False
            if is_first:
                is_first = False
                at_first()
            note()

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)


def on_each_backward_pass(torch: Any, note: Callable[[], object]) -> None:
    """For loops that update weights by hand. It ends once torch loads its compiler, as it does for any optimizer."""
    plain_run = getattr(torch.autograd, "_engine_run_backward", None)
    if plain_run is None or "torch._dynamo" in sys.modules:
        return

    @functools.wraps(plain_run)
    def run(*arguments: Any, **keywords: Any) -> Any:
        result = plain_run(*arguments, **keywords)
        if keywords.get("accumulate_grad"):  # not `torch.autograd.grad`
            note()
        return result

    torch.autograd._engine_run_backward = run
    when_imported("torch._dynamo", lambda _: setattr(torch.autograd, "_engine_run_backward", plain_run))


def on_each_batch(torch: Any, note: Callable[[], object]) -> Callable[[], None]:
    """Gives a function that ends this."""
    iterator, is_compiling = torch.utils.data.dataloader._BaseDataLoaderIter, _compiling_test(torch)
    plain_next = iterator.__next__

    @functools.wraps(plain_next)
    def next_batch(self: Any) -> Any:
        batch = plain_next(self)
        if not is_compiling():
            note()
        return batch

    def end() -> None:
        if iterator.__next__ is next_batch:  # else a profiler has wrapped it since
            iterator.__next__ = plain_next

    iterator.__next__ = next_batch
    return end


def _compiling_test(torch: Any) -> Callable[[], bool]:
    test: Callable[[], bool] = getattr(torch.compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling
    return test
