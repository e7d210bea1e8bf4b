"""The report's schedule: when each attempt ran and on which card, so that idle cards and retries show."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from foldrunner.core.options.units import format_duration
from foldrunner.core.store.records import FAILED
from foldrunner.core.store.states import TrialState
from foldrunner.memory.timeline import read_timeline
from foldrunner.results.report.charts import Axis, time_unit
from foldrunner.results.report.memory import seconds_covered

_MOST_TRIALS = 1500  # more would be under a pixel wide
_LONGEST_PAUSE_SECONDS = 60.0
_LEFT, _RIGHT = 8, 992  # inside the template's 1000 pixels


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
    started = [state for state in states if state.latest]
    shown = started[:_MOST_TRIALS]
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
            seconds = seconds_covered(timeline) if timeline else 0.0
        status = (result.sequel or result.status) if result else "cancelled"
        yield Bar(
            spec.started,
            spec.started + max(seconds, 0.0),
            [f"{spec.host}: {card}" for card in spec.cards or ["CPU"]],
            "failed" if status in FAILED else f"c{colours.get(state.trial.config.id, '')}",
            f"{state.trial.describe()[:200]}, attempt {spec.number}: {status}, {format_duration(seconds)}",
        )


def _without_pauses(bars: list[Bar]) -> tuple[list[Bar], list[float]]:
    """Time from the first start. A run that was resumed a day later would otherwise be two thin lines."""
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
