"""The report's learning curves: a chart per reported metric, and a line per trial.

A trial may report at every step for days, so the reports are streamed and thinned, not held.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from foldrunner.core.store.records import FAILED, Report
from foldrunner.core.store.states import TrialState
from foldrunner.results.history import joined_reports
from foldrunner.results.report.charts import Line, LineChart, Outline, drawable, thinned

_MOST_TRIALS = 60
_MOST_REPORTS = 60_000  # no further trial is read once so many are
_MOST_METRICS = 12
_MOST_SERIES = 500  # of one trial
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
        assert state.latest
        series, count = _series(joined_reports(state.latest))
        trials_read += 1
        reports_read += count
        style = f"c{colours.get(state.trial.config.id, '')}"
        if state.status in FAILED:
            style += " broken"
        for metric, outline in series.items():
            title = f"{state.trial.describe()[:200]}: {state.status}"
            points = sorted(outline.points(), key=lambda point: point[0])
            lines[metric].append(Line(thinned(points, _MOST_POINTS), style, title))
    # The first line is drawn last, on top.
    charts = [LineChart(metric, "step", lines[metric][::-1]) for metric in list(lines)[:_MOST_METRICS]]
    return Curves(charts, trials_read, len(started), len(lines))


def _series(reports: Iterable[Report]) -> tuple[dict[str, Outline], int]:
    """With the number of reports, of which there can be more than memory holds."""
    series: dict[str, Outline] = defaultdict(Outline)
    count = 0
    for report in reports:
        count += 1
        for metric, value in report.metrics.items():
            if drawable(value) and drawable(report.step) and (metric in series or len(series) < _MOST_SERIES):
                series[metric].add((report.step, value))
    return series, count
