"""Learns each config's budget under `gpu_memory="auto"` from what its trials need, so that small ones share a card."""

from __future__ import annotations

from foldrunner.scheduler.placement import budget_for_need
from foldrunner.store.records import Result


class AutoBudget:
    """A config has a card to itself until one of its trials is done and has shown what it needs."""

    def __init__(self, largest: int) -> None:
        self._largest = largest
        self._budgets: dict[str, int] = {}
        self._needs: dict[str, int] = {}

    def knows(self, config: str) -> bool:
        return config in self._budgets

    def budget(self, config: str) -> int | None:
        budget = self._budgets.get(config)
        # Only one such trial fits on a card anyway, so let it have all of it.
        return budget if budget is not None and budget <= self._largest // 2 else None

    def need(self, config: str) -> int | None:
        """Returns the most that a trial of this config has been seen to need, without any margin."""
        return self._needs.get(config)

    def measured(self, config: str, result: Result) -> None:
        """A need of zero is no measure: the trial may have come and gone between two readings."""
        need = result.needed_gpu_bytes or result.peak_gpu_bytes
        self._grow_to(config, budget_for_need(need) if need else self._largest, need)

    def outgrown(self, config: str, budget: int, result: Result) -> None:
        need = result.needed_gpu_bytes
        self._grow_to(config, max(2 * budget, budget_for_need(need or 0)), need)

    def _grow_to(self, config: str, budget: int, need: int | None) -> None:
        self._budgets[config] = max(budget, self._budgets.get(config, 0))
        self._needs[config] = max(need or 0, self._needs.get(config, 0))
