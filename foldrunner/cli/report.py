"""`report`: the HTML report, or a table for a paper."""

from __future__ import annotations

import sys
from pathlib import Path

from foldrunner.cli.json_output import json_text, print_json
from foldrunner.errors import ArgumentError, warn
from foldrunner.observers.terminal import terminal
from foldrunner.observers.terminal.narrow_tables import Table
from foldrunner.options.checks import choice
from foldrunner.results.caveats import caveats
from foldrunner.results.comparison import comparison_table
from foldrunner.results.export import FORMATS, export_table, readable_comparison
from foldrunner.results.report import write_report
from foldrunner.results.tables import summary_table
from foldrunner.results.view import RunView
from foldrunner.safe_text import encodable, printable
from foldrunner.store.folder import RunFolder
from foldrunner.store.output import write_text

_SUFFIXES = {".csv": "csv", ".md": "markdown", ".tex": "latex", ".json": "json"}


def make_report(folder: Path, table: str | None, compare: str | None, out: Path | None, as_json: bool) -> None:
    file_format = _choose_format(table, compare, out, as_json)
    view = RunView(RunFolder(folder))
    if compare is not None:
        view.require_metric(compare)
    for message in (*view.manifest.audit.get("leaks", ()), *caveats(view)):
        warn(printable(message))

    if file_format == "html":
        path = write_report(view, out)
        if as_json:
            print_json({"report": str(path), "summary": summary_table(view).rows})
        else:
            _print(f"Wrote {path}\n")
    elif file_format == "terminal" and compare is not None:
        readable = readable_comparison(view, compare)
        rows = [[encodable(str(cell)) for cell in row] for row in readable.rows]
        terminal().print(Table(list(map(encodable, readable.headers)), rows, headings=["a", "b"]))
    else:
        text = _as_json(view, compare) if file_format == "json" else export_table(view, file_format, compare)
        _print(text if out is None else f"Wrote {write_text(out, text)}\n")


def _choose_format(table: str | None, compare: str | None, out: Path | None, as_json: bool) -> str:
    if table is not None:
        if as_json:
            raise ArgumentError("--table and --json each name a format. Give one of them.")
        return choice(table.lower(), "--table", FORMATS)
    if as_json and compare is not None:
        return "json"
    if out is not None and out.suffix.lower() in _SUFFIXES:
        return _SUFFIXES[out.suffix.lower()]
    if out is None:
        return "html" if compare is None else "terminal"
    if compare is None and out.suffix.lower() in (".html", ".htm", ""):
        return "html"
    endings = ", ".join([".html", *_SUFFIXES] if compare is None else _SUFFIXES)
    raise ArgumentError(f"The name {out.name!r} does not tell the format. End it in one of {endings}, or add --table.")


def _as_json(view: RunView, compare: str | None) -> str:
    if compare is None:
        return json_text({"summary": summary_table(view).rows})
    return json_text({"metric": compare, "comparison": comparison_table(view, compare).rows})


def _print(text: str) -> None:
    sys.stdout.write(encodable(printable(text) if sys.stdout.isatty() else text))
