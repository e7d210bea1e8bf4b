"""Estimates how long a run will still take, from the durations of its done trials."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence

from foldrunner.results.view import RunView


def seconds_to_finish(running: Sequence[float], waiting: float) -> float:
    """Shares the work among as many slots as are busy. `running` has the seconds left of each trial in one."""
    return max((sum(running) + waiting) / len(running), *running)


def seconds_left(view: RunView) -> float | None:
    """Returns `None` unless a trial is done and another runs. Pruning and failures can only make it shorter."""
    durations = defaultdict(list)
    for state in view.states:
        if state.status == "done" and state.result.seconds is not None:
            durations[state.trial.config.id].append(state.result.seconds)
    if not durations:
        return None
    means = {config: statistics.fmean(seconds) for config, seconds in durations.items()}
    usual = statistics.fmean(means.values())
    running, waiting = [], _trials_to_propose(view) * usual
    for state in view.requested:
        whole = means.get(state.trial.config.id, usual)
        if state.status == "running":
            spec = state.latest.spec_if_sound() if state.latest else None
            running.append(max(0.0, whole - (time.time() - spec.started)) if spec else whole)
        elif state.status == "pending":
            waiting += whole
    return seconds_to_finish(running, waiting) if running else None


def _trials_to_propose(view: RunView) -> int:
    selection = view.selection
    if not (selection.search and view.lacks_proposals):
        return 0
    splits = selection.inner or view.manifest.splits
    return sum(selection.search.n - len(selection.proposals.get(split.race, ())) for split in splits)
