"""Learns each config's budget from its trials' peaks under `gpu_memory="auto"`, so that small trials share a card."""

from __future__ import annotations

from foldrunner.scheduler.placement import budget_from_peak


class AutoBudget:
    """A config has a card to itself until one of its trials is done and has shown what it needs."""

    def __init__(self, largest: int) -> None:
        self._largest = largest
        self._budgets: dict[str, int] = {}

    def knows(self, config: str) -> bool:
        return config in self._budgets

    def budget(self, config: str) -> int | None:
        budget = self._budgets.get(config)
        # Only one such trial fits on a card anyway, so let it have all of it.
        return budget if budget is not None and budget <= self._largest // 2 else None

    def measured(self, config: str, peak: int | None) -> None:
        """A peak of zero is no measure: the trial may have come and gone between two readings."""
        self._grow_to(config, budget_from_peak(peak) if peak else self._largest)

    def outgrown(self, config: str, budget: int, peak: int | None) -> None:
        self._grow_to(config, max(2 * budget, budget_from_peak(peak or 0)))

    def _grow_to(self, config: str, budget: int) -> None:
        self._budgets[config] = max(budget, self._budgets.get(config, 0))
