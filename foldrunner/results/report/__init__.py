"""Writes the HTML report and the notebook's table.

Every run ends with a report, so each section bounds its work. Failures and the best configs come first, since long
lists are cut short.
"""

from __future__ import annotations

import functools
import math
import os
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foldrunner.core.options.safe_text import printable, storable
from foldrunner.core.options.units import format_duration, format_metrics, format_number, format_size, plural
from foldrunner.core.store.logs import last_lines
from foldrunner.core.store.output import write_text
from foldrunner.core.store.records import FAILED
from foldrunner.core.store.states import TrialState
from foldrunner.results.caveats import caveats
from foldrunner.results.export import Style, long_summary
from foldrunner.results.external_sets import external_sets
from foldrunner.results.formats import earlier_export, format_of_file
from foldrunner.results.pooled_table import Scores
from foldrunner.results.report.cases import case_scores, forests
from foldrunner.results.report.ranking import rankings, search_section
from foldrunner.results.report.timelines import learning_curves, memory_timelines, schedule
from foldrunner.results.tables import summary_table
from foldrunner.results.view import RunView

if TYPE_CHECKING:
    import jinja2

_MOST_NOTEBOOK_ROWS = 60
_MOST_FAILURES = 30
_MOST_TRIAL_ROWS = 1000
_LOG_LINES = 25
_COLOURS = 8  # as many as the style sheet has


@functools.cache
def _templates() -> jinja2.Environment:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,  # nothing is ever marked as safe, so users' text cannot become markup
        undefined=jinja2.StrictUndefined,
        finalize=jinja2.pass_context(_without_credentials),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=format_number, size=format_size, duration=format_duration, plural=plural, printable=printable
    )
    environment.filters.update(interval=_interval, figure=_figure, p_value=_p_value)
    return environment


def _without_credentials(context: Mapping[str, Any], value: Any) -> Any:
    """Hides credentials in each text that a template puts out. Markup from a macro has been through here."""
    return context["view"].credentials.hide(value) if type(value) is str else value


def _p_value(p: float) -> str:
    if math.isnan(p):
        return _figure(p)
    return "< 0.0001" if p < 0.0001 else f"{p:.4f}"


def _figure(value: float) -> str:
    return "\N{EN DASH}" if math.isnan(value) else format_number(value)


def _interval(row: Mapping[str, Any]) -> str:
    if math.isnan(row["ci_low"]):
        return "no interval"
    return f"{format_number(row['ci_low'])} to {format_number(row['ci_high'])}"


def write_report(
    view: RunView, path: str | os.PathLike[str] | None = None, by: str | None = None, scores: Scores | None = None
) -> Path:
    if path is not None:
        format_of_file(path, "html")
    page = _templates().get_template("report.html").render(_page_content(view, by, scores))
    if path is None:
        return write_text(view.folder.report_file, page)
    earlier_export(path)  # refuses to replace any other file
    return write_text(path, page)


def notebook_table(view: RunView) -> str:
    table = long_summary(summary_table(view), Style(view))
    page = _templates().get_template("notebook.html").render(_headline(view), table=table, most=_MOST_NOTEBOOK_ROWS)
    return storable(page)


@dataclass(frozen=True)
class Failure:
    state: TrialState
    log_tail: str


def _headline(view: RunView) -> dict[str, Any]:
    """Gathers what nobody should read a score without: the trials' statuses, leaks and caveats."""
    return {
        "view": view,
        "name": view.folder.path.name,
        "counts": Counter(state.status for state in view.states),
        "leaks": view.manifest.audit.get("leaks", []),
        "caveats": list(caveats(view)),
    }


def _page_content(view: RunView, by: str | None, scores: Scores | None) -> dict[str, Any]:
    """Gathers the variables of the report's template."""
    manifest = view.manifest
    ranked = rankings(view)
    configs = ranked[0].order if ranked else list(view.by_config)  # best first, if there is an objective
    failed = _varied_first([state for state in view.states if state.status in FAILED])
    others = [state for config in configs for state in view.by_config[config] if state.status not in FAILED]
    rest = [state for state in view.states if state.trial.split.stage in ("inner", "refit")]
    rest.sort(key=lambda state: state.trial.split.stage != "refit")
    ordered = [*failed, *others, *(state for state in rest if state.status not in FAILED)]
    coloured = list(dict.fromkeys(filter(None, view.selection.chosen.values()))) if view.is_nested else configs
    colours = {config: str(position) for position, config in enumerate(coloured[:_COLOURS])}
    sets = external_sets(view)
    cases, pooled = case_scores(view, configs, by, sets)
    return _headline(view) | {
        "manifest": manifest,
        "split_count": len(view.splits),
        "notices": view.folder.writer().get("notices", []),
        "colours": colours,
        "rankings": ranked,
        "search": search_section(view, colours),
        "cases": cases,
        "sets": [(one, list(one.ensembles(most_array_bytes=0))) for one in sets],
        "forests": [plot for one in ([scores] if scores else pooled) for plot in forests(one)],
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
    """Orders failures one of each kind in turn, so that a thousand equal ones do not hide a different one."""
    kinds: dict[tuple[str, str], list[TrialState]] = {}
    for state in failed:
        error_name = (state.result.error or "").partition(":")[0][:20]
        kinds.setdefault((state.status, error_name), []).append(state)
    return [state for turn in zip_longest(*kinds.values()) for state in turn if state]
