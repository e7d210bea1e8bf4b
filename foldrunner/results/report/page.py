"""Gathers what the report's template shows, with failures and the best configs first, as long lists are cut short."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from foldrunner.core.options.units import format_metrics
from foldrunner.core.store.logs import last_lines
from foldrunner.core.store.records import FAILED
from foldrunner.core.store.states import TrialState
from foldrunner.results.caveats import caveats
from foldrunner.results.interval_notes import note_on_intervals
from foldrunner.results.report.cases import case_scores
from foldrunner.results.report.curves import learning_curves
from foldrunner.results.report.memory import memory_timelines
from foldrunner.results.report.ranking import rankings
from foldrunner.results.report.schedule import schedule
from foldrunner.results.report.search import search_section
from foldrunner.results.view import RunView

_MOST_FAILURES = 30
_MOST_TRIAL_ROWS = 1000
_LOG_LINES = 25
_COLOURS = 8  # as many as the style sheet has


@dataclass(frozen=True)
class Failure:
    state: TrialState
    log_tail: str


def headline(view: RunView) -> dict[str, Any]:
    """What nobody should read a score without."""
    return {
        "name": view.folder.path.name,
        "counts": Counter(state.status for state in view.states),
        "leaks": view.manifest.audit.get("leaks", []),
        "caveats": list(caveats(view)),
    }


def page_content(view: RunView, by: str | None) -> dict[str, Any]:
    manifest = view.manifest
    ranked = rankings(view)
    configs = ranked[0].order if ranked else list(view.by_config)  # best first, by the first metric
    failed = _varied_first([state for state in view.states if state.status in FAILED])
    others = [state for config in configs for state in view.by_config[config] if state.status not in FAILED]
    rest = [state for state in view.states if state.trial.split.stage in ("inner", "refit")]
    rest.sort(key=lambda state: state.trial.split.stage != "refit")
    ordered = [*failed, *others, *(state for state in rest if state.status not in FAILED)]
    coloured = list(dict.fromkeys(filter(None, view.selection.chosen.values()))) if view.is_nested else configs
    colours = {config: str(position) for position, config in enumerate(coloured[:_COLOURS])}
    return headline(view) | {
        "view": view,
        "manifest": manifest,
        "split_count": len(view.splits),
        "notices": view.folder.writer().get("notices", []),
        "colours": colours,
        "rankings": ranked,
        "interval_note": note_on_intervals([row.summary for ranking in ranked for row in ranking.rows]),
        "search": search_section(view, colours),
        "cases": case_scores(view, configs, by),
        "curves": learning_curves(ordered, colours),
        "memory": memory_timelines(ordered),
        "schedule": schedule(view.states, colours),
        "failed_count": len(failed),
        "failures": [Failure(state, _log_tail(state)) for state in failed[:_MOST_FAILURES]],
        "trials": [(state, format_metrics(state.result.metrics, 4)) for state in ordered[:_MOST_TRIAL_ROWS]],
        "provenance": {"foldrunner": manifest.version, **manifest.provenance},
        "written": time.strftime("%Y-%m-%d %H:%M %Z"),
    }


def _log_tail(state: TrialState) -> str:
    return "\n".join(last_lines(state.latest.log, _LOG_LINES)) if state.latest else ""


def _varied_first(failed: list[TrialState]) -> list[TrialState]:
    """One of each kind in turn, so that a thousand equal failures do not hide a different one."""
    kinds: dict[tuple[str, str], list[TrialState]] = {}
    for state in failed:
        error_name = (state.result.error or "").partition(":")[0][:20]
        kinds.setdefault((state.status, error_name), []).append(state)
    return [state for turn in zip_longest(*kinds.values()) for state in turn if state]
