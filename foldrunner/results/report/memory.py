"""The report's memory charts: use over time against the budget.

A trial's attempts are laid end to end, so that a leak shows across its restarts.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from foldrunner.core.options.units import GIB, MIB, format_size
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.records import OUT_OF_MEMORY
from foldrunner.core.store.states import TrialState
from foldrunner.memory.timeline import Bucket, Timeline, read_timeline
from foldrunner.results.report.charts import Line, LineChart, thinned, time_unit

_MOST_TRIALS = 12
_MOST_ATTEMPTS = 12
_MOST_POINTS = 200
_EXIT_SECONDS = 2.0


@dataclass(frozen=True)
class TrialMemory:
    state: TrialState
    charts: list[LineChart]
    attempts: int  # how many of the latest are drawn


def memory_timelines(states: Sequence[TrialState]) -> list[TrialMemory]:
    """For trials that ran out of memory, then those with a telling diagnosis, then the highest peaks."""

    def urgency(state: TrialState) -> tuple[bool, bool, int, int]:
        result = state.result
        telling = not (result.diagnosis or "unknown").startswith(("steady", "unknown"))
        return state.status in OUT_OF_MEMORY, telling, result.peak_gpu_bytes or 0, result.peak_ram_bytes or 0

    chosen = sorted((state for state in states if state.latest), key=urgency, reverse=True)[:_MOST_TRIALS]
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
        charts.append(_chart(of_card, "gpu", "GPU memory" if len(cards) == 1 else f"GPU memory on card {card}"))
    charts.append(_chart(timelines, "ram", "Host memory"))
    return TrialMemory(state, [chart for chart in charts if chart], len(timelines))


def seconds_covered(timeline: Timeline) -> float:
    return max((series.buckets[-1].last for series in timeline.by_seconds.values() if series.buckets), default=0.0)


def _before_the_exit(buckets: list[Bucket]) -> list[Bucket]:
    """The last readings can be of a process that is giving its memory back, or gone, and would draw a plunge."""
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


def _chart(timelines: Sequence[tuple[AttemptFolder, Timeline]], figure: str, name: str) -> LineChart | None:
    lines, start = [], 0.0
    for attempt, timeline in timelines:
        end = start + seconds_covered(timeline)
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
