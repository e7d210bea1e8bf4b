"""A source decides which trials a run has. A `Feed` asks it for trials and tells it their results."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from foldrunner.core.scheduler.loop import Turn
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.records import Result, Selection, TrialRef

# How a source describes new trials: by a whole plan, which the core hands on unread, or as `MoreTrials`.
Trials = TypeVar("Trials", covariant=True)


@dataclass(frozen=True)
class MoreTrials:
    """Adds trials to the plan that is already stored, with the decisions that led to them."""

    trials: list[TrialRef]
    selection: Selection
    turn: Turn  # sorts all trials that wait: the lowest starts first


@dataclass(frozen=True)
class Request(Generic[Trials]):
    """Holds what a source wants now.

    Attributes:
        start: The trials to add. A trial that already waits or runs is not started twice.
        stop: The ids of trials that the source no longer wants. They end as `pruned`, whether they run or wait.
    """

    start: Trials | None = None
    stop: Collection[str] = ()


class Source(Generic[Trials]):
    """Feeds a run with trials. The run ends once the source asks for nothing and no trial is left.

    Example:
        >>> class UntilGoodEnough(Source):
        ...     def __init__(self, plans):
        ...         self.plans, self.may_go_on = list(plans), True
        ...     def ask(self, running):
        ...         may_go_on, self.may_go_on = self.may_go_on, False
        ...         return Request(self.plans.pop(0) if may_go_on and self.plans else None)
        ...     def tell(self, trial, result):
        ...         self.may_go_on = result.metrics.get("dice", 0) < 0.9
    """

    def ask(self, running: Mapping[str, AttemptFolder]) -> Request[Trials]:
        """Returns the trials to start and to stop. It is called on every round of the executor.

        `running` has the latest attempt of each trial that has started and not ended, by the trial's id.
        """
        return Request()

    def tell(self, trial: TrialRef, result: Result) -> None:
        """Takes a trial's result: after its last attempt, or at once if an earlier call's result is kept."""


class Grid(Source[Trials]):
    """Asks for all trials of one plan at once."""

    def __init__(self, plan: Trials) -> None:
        self._request = Request(plan)

    def ask(self, running: Mapping[str, AttemptFolder]) -> Request[Trials]:
        request, self._request = self._request, Request()
        return request
