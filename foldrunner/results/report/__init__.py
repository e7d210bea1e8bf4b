"""The HTML report and the notebook table. Every run ends with a report, so each section bounds its work."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foldrunner.core.options.safe_text import printable, storable
from foldrunner.core.options.units import format_duration, format_number, format_size, plural
from foldrunner.core.store.output import write_text
from foldrunner.results.export import readable_summary
from foldrunner.results.report.page import headline, page_content
from foldrunner.results.tables import summary_table
from foldrunner.results.view import RunView

if TYPE_CHECKING:
    import jinja2

_MOST_NOTEBOOK_ROWS = 60


@functools.cache
def _templates() -> jinja2.Environment:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,  # nothing is ever marked as safe, so users' text cannot become markup
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=format_number, size=format_size, duration=format_duration, plural=plural, printable=printable
    )
    environment.filters["interval"] = _interval
    return environment


def _interval(row: Mapping[str, Any]) -> str:
    return (
        "no interval" if math.isnan(row["ci_low"]) else " to ".join(map(format_number, (row["ci_low"], row["ci_high"])))
    )


def write_report(view: RunView, path: str | os.PathLike[str] | None = None, by: str | None = None) -> Path:
    page = _templates().get_template("report.html").render(page_content(view, by))
    return write_text(view.folder.report_file if path is None else path, page)


def notebook_table(view: RunView) -> str:
    template = _templates().get_template("notebook.html")
    page = template.render(headline(view), table=readable_summary(view, summary_table(view)), most=_MOST_NOTEBOOK_ROWS)
    return storable(page)
