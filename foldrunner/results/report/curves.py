"""Learning curves: a chart per reported metric, and a line per trial."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from foldrunner.results.report.charts import Line, LineChart, Point, drawable, thinned
from foldrunner.store.records import FAILED, Report
from foldrunner.store.states import TrialState

_MOST_TRIALS = 60
_MOST_REPORTS = 60_000  # no further trial is read once so many are
_MOST_METRICS = 12
_MOST_POINTS = 200


@dataclass(frozen=True)
class Curves:
    charts: list[LineChart]
    trials_read: int
    trials_started: int
    metric_count: int


def learning_curves(states: Sequence[TrialState], colours: Mapping[str, str]) -> Curves:
    """`states` are in order of interest."""
    started = [state for state in states if state.latest]
    failed = [state for state in started if state.status in FAILED]
    others = [state for state in started if state.status not in FAILED]
    half = _MOST_TRIALS // 2  # many failures must leave room for the best configs
    lines: dict[str, list[Line]] = defaultdict(list)
    trials_read = reports_read = 0
    for state in [*failed[:half], *others, *failed[half:]][:_MOST_TRIALS]:
        if reports_read > _MOST_REPORTS:
            break
        reports = _reports(state)
        trials_read, reports_read = trials_read + 1, reports_read + len(reports)
        style = f"c{colours.get(state.trial.config.id, '')}" + " broken" * (state.status in FAILED)
        for metric, points in _series(reports).items():
            title = f"{state.trial.describe()[:200]}: {state.status}"
            lines[metric].append(Line(thinned(points, _MOST_POINTS), style, title))
    # The first line is drawn last, on top.
    charts = [LineChart(metric, "step", lines[metric][::-1]) for metric in list(lines)[:_MOST_METRICS]]
    return Curves(charts, trials_read, len(started), len(lines))


def _reports(state: TrialState) -> list[Report]:
    """The latest attempt's, after those of the attempts that it went on from."""
    reports: list[Report] = []
    for attempt in reversed(state.folder.attempts()):
        if (attempt.path / state.folder.work.name).exists():  # its files were set aside: what follows began anew
            break
        redone_from = reports[0].step if reports else math.inf
        reports[:0] = [report for report in attempt.reports() if report.step < redone_from]
    return reports


def _series(reports: Sequence[Report]) -> dict[str, list[Point]]:
    series: dict[str, list[Point]] = defaultdict(list)
    for report in reports:
        for metric, value in report.metrics.items():
            if drawable(value) and drawable(report.step):
                series[metric].append((report.step, value))
    return {metric: sorted(points, key=lambda point: point[0]) for metric, points in series.items()}
