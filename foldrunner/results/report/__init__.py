"""The HTML report and the notebook table. Every run ends with a report, so each section bounds its work."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING

from foldrunner.display import number
from foldrunner.results.export import readable_summary
from foldrunner.results.output import write_text
from foldrunner.results.report.page import headline, page_content
from foldrunner.results.snapshot import Snapshot
from foldrunner.store.logs import printable
from foldrunner.units import format_duration, format_size, plural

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
        number=number, size=format_size, duration=format_duration, plural=plural, printable=printable
    )
    return environment


def write_report(snapshot: Snapshot, path: str | os.PathLike[str] | None = None) -> Path:
    """Write the report atomically, by default as `report.html` in the run folder.

    Raises:
        FolderError: The file cannot be written.

    Example:
        >>> write_report(Snapshot(folder, as_writer=True))
    """
    page = _templates().get_template("report.html").render(page_content(snapshot))
    return write_text(snapshot.folder.path / "report.html" if path is None else path, page)


def notebook_table(snapshot: Snapshot) -> str:
    template = _templates().get_template("notebook.html")
    page = template.render(headline(snapshot), table=readable_summary(snapshot), most=_MOST_NOTEBOOK_ROWS)
    return page.encode(errors="backslashreplace").decode()  # a lone surrogate cannot be sent to the browser
