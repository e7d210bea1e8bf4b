"""Draws the report's charts over time: learning curves, memory against the budget, and the schedule of attempts.

A trial may report at every step for days, so its reports are streamed and thinned, never held.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from foldrunner.core.options import MIB
from foldrunner.core.options.units import GIB, format_duration, format_size
from foldrunner.core.scheduler.recovery import names_a_fault
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.records import FAILED, OUT_OF_MEMORY, Report
from foldrunner.core.store.states import TrialState
from foldrunner.memory.timeline import Bucket, Timeline, read_timeline
from foldrunner.results.report.charts import Axis, Line, LineChart, Outline, drawable, thinned, time_unit
from foldrunner.results.tables import joined_reports

_MOST_CURVES = 60  # trials
_MOST_REPORTS = 60_000  # once so many are read, no further trial is
_MOST_METRICS = 12
_MOST_SERIES = 500  # of one trial
_MOST_POINTS = 200
_MOST_MEMORY_TRIALS = 12
_MOST_ATTEMPTS = 12
_EXIT_SECONDS = 2.0
_MOST_SCHEDULED_TRIALS = 1500  # more would be under a pixel wide
_LONGEST_PAUSE_SECONDS = 60.0
_LEFT, _RIGHT = 8, 992  # inside the template's 1000 pixels


@dataclass(frozen=True)
class Curves:
    charts: list[LineChart]
    trials_read: int
    trials_started: int
    metric_count: int


def learning_curves(states: Sequence[TrialState], colours: Mapping[str, str]) -> Curves:
    """Draws a chart per reported metric, with a line per trial. `states` are in order of interest."""
    started = [state for state in states if state.latest]
    failed = [state for state in started if state.status in FAILED]
    others = [state for state in started if state.status not in FAILED]
    half = _MOST_CURVES // 2  # many failures must leave room for the best configs
    lines: dict[str, list[Line]] = defaultdict(list)
    trials_read = reports_read = 0
    for state in [*failed[:half], *others, *failed[half:]][:_MOST_CURVES]:
        if reports_read > _MOST_REPORTS:
            break
        assert state.latest
        series, count = _series(joined_reports(state.latest))
        trials_read += 1
        reports_read += count
        style = "refit" if state.trial.split.stage == "refit" else f"c{colours.get(state.trial.config.id, '')}"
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
    """Outlines each metric's curve, and counts the reports, of which there can be more than memory holds."""
    series: dict[str, Outline] = defaultdict(Outline)
    count = 0
    for report in reports:
        count += 1
        for metric, value in report.metrics.items():
            if drawable(value) and drawable(report.step) and (metric in series or len(series) < _MOST_SERIES):
                series[metric].add((report.step, value))
    return series, count


@dataclass(frozen=True)
class TrialMemory:
    state: TrialState
    charts: list[LineChart]
    attempts: int  # how many of the latest are drawn


def memory_timelines(states: Sequence[TrialState]) -> list[TrialMemory]:
    """Draws memory over time for the trials that ran out of it, then those with a diagnosis, then the largest."""

    def urgency(state: TrialState) -> tuple[bool, bool, int, int]:
        result = state.result
        has_a_fault = result.diagnosis is not None and names_a_fault(result.diagnosis)
        return state.status in OUT_OF_MEMORY, has_a_fault, result.peak_gpu_bytes or 0, result.peak_ram_bytes or 0

    chosen = sorted((state for state in states if state.latest), key=urgency, reverse=True)[:_MOST_MEMORY_TRIALS]
    return [memory for memory in map(_trial_memory, chosen) if memory.charts]


def _trial_memory(state: TrialState) -> TrialMemory:
    attempts = state.folder.attempts()[-_MOST_ATTEMPTS:]
    timelines = []
    for attempt in attempts:
        if timeline := read_timeline(attempt):
            timelines.append((attempt, timeline))
    cards = sorted({card for _, timeline in timelines for card in timeline.cards()})
    charts = []
    for card in cards:
        of_card = [(attempt, timeline.of_card(card)) for attempt, timeline in timelines]
        charts.append(_memory_chart(of_card, "gpu", "GPU memory" if len(cards) == 1 else f"GPU memory on card {card}"))
    charts.append(_memory_chart(timelines, "ram", "Host memory"))
    return TrialMemory(state, [chart for chart in charts if chart], len(timelines))


def _seconds_covered(timeline: Timeline) -> float:
    return max((series.buckets[-1].last for series in timeline.by_seconds.values() if series.buckets), default=0.0)


def _before_the_exit(buckets: list[Bucket]) -> list[Bucket]:
    """Drops the last readings if the process was giving its memory back, since they would draw a plunge."""
    kept = list(buckets)
    while kept and not kept[-1].high:
        kept.pop()
    if not kept:
        return kept
    exit_begins = max(kept[-1].last - _EXIT_SECONDS, 0.8 * kept[-1].last)
    level = max(bucket.high for bucket in kept if bucket.last >= exit_begins)
    while kept[-1].high < 0.9 * level:
        kept.pop()
    return kept


def _memory_chart(timelines: Sequence[tuple[AttemptFolder, Timeline]], figure: str, name: str) -> LineChart | None:
    """Lays a trial's attempts end to end, so that a leak shows across its restarts."""
    lines, start = [], 0.0
    for attempt, timeline in timelines:
        end = start + _seconds_covered(timeline)
        for key, style, label in ((f"{figure}_others", "others", "other processes"), (figure, "used", "this trial")):
            buckets = timeline.by_seconds[key].buckets if key in timeline.by_seconds else []
            if key == figure:
                buckets = _before_the_exit(buckets)
            peak = max((bucket.high for bucket in buckets), default=0)
            if peak:
                points = thinned([(start + bucket.last, bucket.high) for bucket in buckets], _MOST_POINTS)
                lines.append(Line(points, style, f"attempt {attempt.number}, {label}: up to {format_size(peak)}"))
        budget = timeline.gpu_budget if figure == "gpu" else timeline.ram_budget
        if budget:
            lines.append(Line([(start, budget), (end, budget)], "budget", f"budget: {format_size(budget)}"))
        start = end
    if not any(line.style == "used" for line in lines):
        return None
    highest = max(value for line in lines for _, value in line.points)
    size_name, size = ("GiB", GIB) if highest >= GIB else ("MiB", MIB)
    time_name, seconds = time_unit(start)
    scaled = [Line([(x / seconds, y / size) for x, y in line.points], line.style, line.title) for line in lines]
    return LineChart(f"{name}, {size_name}", time_name, scaled, from_zero=True)


@dataclass(frozen=True)
class Bar:
    start: float
    end: float
    places: list[str]
    style: str
    title: str


@dataclass(frozen=True)
class Schedule:
    lanes: dict[str, list[list[Bar]]]  # by place, in pixels. Attempts that ran at once are in different lanes
    axis: Axis
    unit: str
    pauses: list[float]
    trials_shown: int
    trials_started: int


def schedule(states: Sequence[TrialState], colours: Mapping[str, str]) -> Schedule:
    """Draws when each attempt ran and on which card, so that idle cards and retries show."""
    started = [state for state in states if state.latest]
    shown = started[:_MOST_SCHEDULED_TRIALS]
    bars, pauses = _without_pauses([bar for state in shown for bar in _bars(state, colours)])
    span = max((bar.end for bar in bars), default=0.0)
    unit, seconds = time_unit(span)
    axis = Axis([0.0, span / seconds], _LEFT, _RIGHT)
    lanes: dict[str, list[list[Bar]]] = defaultdict(list)
    for bar in bars:
        placed = replace(bar, start=axis.at(bar.start / seconds), end=axis.at(bar.end / seconds))
        for place in bar.places:
            _add_to_free_lane(lanes[place], placed)
    marks = [axis.at(pause / seconds) for pause in pauses]
    return Schedule(dict(sorted(lanes.items())), axis, unit, marks, len(shown), len(started))


def _add_to_free_lane(lanes: list[list[Bar]], bar: Bar) -> None:
    for lane in lanes:
        if lane[-1].end <= bar.start:
            lane.append(bar)
            return
    lanes.append([bar])


def _bars(state: TrialState, colours: Mapping[str, str]) -> Iterator[Bar]:
    assert state.latest
    attempts = state.folder.attempts() if state.attempts > 1 else [state.latest]
    for attempt in attempts:
        spec = attempt.spec_if_sound()
        if not spec:
            continue
        result = state.result if attempt.number == state.attempts else attempt.result()
        seconds = result.seconds if result else None
        if seconds is None:  # still running, or killed along with the run
            timeline = read_timeline(attempt)
            seconds = _seconds_covered(timeline) if timeline else 0.0
        status = (result.retry_reason or result.status) if result else "cancelled"
        yield Bar(
            spec.started,
            spec.started + max(seconds, 0.0),
            [f"{spec.host}: {card}" for card in spec.cards or ["CPU"]],
            "failed" if status in FAILED else f"c{colours.get(state.trial.config.id, '')}",
            f"{state.trial.describe()[:200]}, attempt {spec.number}: {status}, {format_duration(seconds)}",
        )


def _without_pauses(bars: list[Bar]) -> tuple[list[Bar], list[float]]:
    """Counts time from the first start, and returns the bars with the places where long pauses were cut out.

    A run that was resumed a day later would otherwise be two thin lines.
    """
    bars = sorted(bars, key=lambda bar: bar.start)
    moved, pauses = [], []
    skipped = busy_until = bars[0].start if bars else 0.0
    for bar in bars:
        if bar.start - busy_until > _LONGEST_PAUSE_SECONDS:
            pauses.append(busy_until - skipped)
            skipped += bar.start - busy_until
        busy_until = max(busy_until, bar.end)
        moved.append(replace(bar, start=bar.start - skipped, end=bar.end - skipped))
    return moved, pauses
