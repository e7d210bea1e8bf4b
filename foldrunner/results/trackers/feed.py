"""Brings a tracker up to date with a trial's files, and says what a tracker has to offer for that."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from foldrunner.core.store.attempts import AttemptFolder, inherited_reports
from foldrunner.core.store.records import Report, Result, TrialRef
from foldrunner.results.view import RunView

_REPORTS_AT_ONCE = 500
_LARGEST_STEP = 2**63 - 1


def whole_step(step: float) -> int:
    """Trackers store a step as a 64-bit integer."""
    return max(-_LARGEST_STEP, min(math.floor(step), _LARGEST_STEP))


class Curve(Protocol):
    """One trial's place in a tracker. It is given the trial's reports from the first, whatever it has had before."""

    def add(self, reports: Sequence[Report]) -> None: ...

    def end(self, result: Result, metrics: Mapping[str, float], last_step: float) -> None: ...

    def close(self) -> None: ...


class Tracker(Protocol):
    place: str  # where a person finds the run

    def open(self, trial: TrialRef, attempt: AttemptFolder, params: Mapping[str, Any], result: Result) -> Curve | None:
        """`None` if it has the trial with this result already."""

    def summarize(self, view: RunView) -> None: ...


@dataclass
class _Open:
    curve: Curve
    attempt: int
    offset: int = 0
    matches_offset: int = 0
    has_inherited: bool = False
    last_step: float = 0
    reported: set[str] = field(default_factory=set)
    own: set[str] = field(default_factory=set)  # reported by the task itself, and not read from a command's output


class Feed:
    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self.batches_sent = 0
        self._open: dict[str, _Open] = {}

    def update(self, trial: TrialRef, attempt: AttemptFolder, result: Result) -> None:
        """Sends the reports that are new, and then the result unless the trial goes on."""
        goes_on = result.status in ("running", "pending")
        known = self._open.get(trial.id)
        if known is None or known.attempt != attempt.number:
            self._close(trial.id)
            spec = attempt.spec_if_sound()
            params = trial.config.params | (spec.overrides if spec else result.overrides)
            curve = self.tracker.open(trial, attempt, params, result)
            if curve is None:
                return
            known = self._open[trial.id] = _Open(curve, attempt.number)
        reports = _new_reports(known, attempt, goes_on)
        while batch := list(itertools.islice(reports, _REPORTS_AT_ONCE)):
            known.curve.add(batch)
            known.last_step = batch[-1].step
            known.reported.update(name for report in batch for name in report.metrics)
            self.batches_sent += 1
        if not goes_on:
            known.curve.end(result, _named_apart(result.metrics, known.reported), known.last_step)
            self._close(trial.id)

    def _close(self, trial_id: str) -> None:
        if trial_id in self._open:
            self._open.pop(trial_id).curve.close()

    def close(self) -> None:
        for trial_id in list(self._open):
            self._close(trial_id)


def _new_reports(known: _Open, attempt: AttemptFolder, goes_on: bool) -> Iterator[Report]:
    if not known.has_inherited:
        if goes_on and attempt.last_report() is None:  # only its first step shows how much of the curve it redoes
            return
        known.has_inherited = True
        yield from inherited_reports(attempt)
    for report, offset in attempt.reports_from(known.offset):
        known.offset = offset
        known.own.update(report.metrics)
        yield report
    for match, offset in attempt.matches_from(known.matches_offset):
        known.matches_offset = offset
        if known.own.isdisjoint(match.metrics):
            yield match


def _named_apart(metrics: Mapping[str, float], curves: Collection[str]) -> dict[str, float]:
    """A result need not be its curve's last point: it may be of the best epoch."""
    return {f"final/{name}" if name in curves else name: value for name, value in metrics.items()}
