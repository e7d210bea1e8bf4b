"""Finds what holds memory, once it is seen to grow."""

from __future__ import annotations

from collections.abc import Mapping

from foldrunner.store.timeline import Finding


class Inspector:
    def observe(self, step: float, figures: Mapping[str, int]) -> list[Finding]:
        """Called inside every `report()`, with the `by_step` figures of a timeline that this process can read."""
        return []

    def after_failure(self, error: BaseException) -> list[Finding]:
        """Called when the task has raised an out-of-memory error, while its frames are still alive."""
        return []
