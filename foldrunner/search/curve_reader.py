"""Reads the curve by which a trial is pruned, and withholds one whose steps do not count as those of the others."""

from __future__ import annotations

from foldrunner.core.store.attempts import AttemptFolder, inherited_reports
from foldrunner.core.store.records import Manifest, Report
from foldrunner.core.store.tracking import training_number
from foldrunner.search.curves import Curve


class CurveReader:
    """Follows the objective in one attempt's reports, or in a command's output."""

    def __init__(self, attempt: AttemptFolder, manifest: Manifest) -> None:
        self.attempt = attempt
        self._objective, self._sign = manifest.selection.objective or "", manifest.selection.sign
        self._reads_output = self._objective in manifest.task.patterns
        spec = attempt.spec_if_sound()
        # A race foresees a training's length from its config, and a smaller batch may take many times the steps.
        self._is_comparable = not (spec and spec.overrides)
        self._curve, self._offset = Curve(), 0
        for report in inherited_reports(attempt):
            self._add(report)

    def curve(self) -> Curve | None:
        """`None` if it cannot be held against other curves."""
        read = self.attempt.matches_from if self._reads_output else self.attempt.reports_from
        for report, offset in read(self._offset):
            if self._reads_output and report.step == 0 and self._objective in report.metrics:
                self._is_comparable &= self._begins_anew(report.metrics[self._objective])
            self._add(report)
            self._offset = offset
        return self._curve if self._is_comparable else None

    def _add(self, report: Report) -> None:
        value = report.metrics.get(self._objective)
        if value is not None:
            self._curve.add(report.step, self._sign * value)

    def _begins_anew(self, first_value: float) -> bool:
        """Matches count from 0 also in a command that goes on from a checkpoint. Only their values tell."""
        for number in range(training_number(self.attempt), self.attempt.number):
            for match, _ in self.attempt.trial.attempt(number).matches_from(0):
                if self._objective in match.metrics:
                    return match.metrics[self._objective] == first_value
        return True
