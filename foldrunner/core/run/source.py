"""A source of trials: what decides which trials a run has. The session asks it, and nothing below knows of it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from foldrunner.core.run.executor import Work
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.records import Result, Selection, TrialRef

if TYPE_CHECKING:
    from foldrunner.session.plan import Plan


@dataclass(frozen=True)
class Further:
    """More trials of the plan that is stored, with the decisions that led to them."""

    trials: list[TrialRef]
    selection: Selection


class Source:
    """Is asked on every round of the executor. The run ends once it has nothing more and no trial is left.

    Example:
        >>> class UntilGoodEnough(Source):
        ...     def __init__(self, plans):
        ...         self.plans, self.may_go_on = list(plans), True
        ...     def more(self):
        ...         may_go_on, self.may_go_on = self.may_go_on, False
        ...         return self.plans.pop(0) if may_go_on and self.plans else None
        ...     def ended(self, trial, result):
        ...         self.may_go_on = result.metrics.get("dice", 0) < 0.9
    """

    def more(self) -> Plan | Further | None:
        """Further trials, or `None` for now. One that is under way already is not started twice."""
        return None

    def sift(self, work: Work) -> Work:
        """Sees what the session makes of its trials before that is stored, and may reorder them or hold some back."""
        return work

    def started(self, trial: TrialRef, attempt: AttemptFolder) -> None:
        """The attempt's folder gathers its reports."""

    def ended(self, trial: TrialRef, result: Result) -> None:
        """For each trial that it gave: after its last attempt, or at once if an earlier result stands."""

    def to_drop(self) -> Collection[str]:
        """The ids of trials that it no longer wants. They end as `pruned`, whether they run or wait."""
        return ()


class Grid(Source):
    """Every config on every split, all at once."""

    def __init__(self, plan: Plan) -> None:
        self._plan: Plan | None = plan

    def more(self) -> Plan | None:
        plan, self._plan = self._plan, None
        return plan
