"""The commands `report` and `compare`: write the HTML report or a table, or send a run to a tracker."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from foldrunner.cli.arguments import named_values, read_option
from foldrunner.cli.json_output import json_text, print_json
from foldrunner.core.options.checks import choice
from foldrunner.core.options.run_options import Options
from foldrunner.core.options.safe_text import printable
from foldrunner.core.store.folder import RunFolder
from foldrunner.errors import ArgumentError, warn
from foldrunner.results.caveats import caveats
from foldrunner.results.comparison import runs_table
from foldrunner.results.export import LAYOUTS, Style, methods_text, readable_runs, tables_to_export
from foldrunner.results.formats import FORMATS, Readable, format_of_file, formatted, write_export
from foldrunner.results.pooled_table import pooled_scores
from foldrunner.results.report import write_report
from foldrunner.results.tables import Table, summary_table
from foldrunner.results.terminal import Table as TerminalTable
from foldrunner.results.terminal import terminal
from foldrunner.results.trackers import send_run
from foldrunner.results.view import RunView


def make_report(
    folder: Path,
    table: str | None,
    compare: str | None,
    out: Path | None,
    as_json: bool,
    layout: str = "long",
    pooled: str | None = None,
    by: str | None = None,
    baseline: Sequence[str] | None = None,
    digits: int | None = None,
) -> None:
    is_long = choice(layout, "--layout", LAYOUTS) == "long"
    if compare is not None and pooled is not None:
        raise ArgumentError("--compare and --pooled each ask for another table. Give one of them.")
    is_page = out is not None and format_of_file(out, None) == "html"
    file_format = _choose_format(table, out, as_json, is_long and compare is None and (pooled is None or is_page))
    if by is not None and pooled is None and file_format != "html":
        raise ArgumentError("--by breaks scores per case down. Name them, as in --pooled dice --by site.")
    if baseline and pooled is None:
        raise ArgumentError("--baseline compares scores per case. Name them, as in --pooled dice --baseline lr=0.1.")
    view = RunView(RunFolder(folder))
    if compare is not None:
        view.require_metric(compare)
    for message in (*view.manifest.audit.get("leaks", ()), *caveats(view)):
        warn(printable(message))

    style, scores = Style(view, digits=digits), None
    if pooled is not None:
        scores = pooled_scores(view, pooled, by=by, baseline=_baseline(baseline) if baseline else None)
        scores.warn_of_caveats()

    if file_format == "html":
        path = write_report(view, out, None if scores else by, scores)
        if as_json:
            print_json({"report": str(path), "summary": summary_table(view).rows})
        else:
            _print(f"Wrote {path}\n")
    elif layout == "methods" and compare is None:
        text = methods_text(view, "markdown" if file_format == "terminal" else file_format, style, scores)
        _print(text if out is None else f"Wrote {write_export(out, text, view.folder)}\n")
    else:
        in_full, readable = tables_to_export(view, style, layout, compare, scores)
        if compare is not None and not in_full.rows and view.pruned:
            warn("There is no pair to compare, as pruned configs are left out.")
        document: dict[str, Any] = {"summary": in_full.rows}
        if compare or pooled:
            document = {"metric": compare or pooled, "comparison" if compare else "pooled": in_full.rows}
        _print_or_write(in_full, readable, document, file_format, out, view.folder)


def _baseline(words: Sequence[str]) -> dict[str, Any] | str:
    """Reads a config's id, or `NAME=VALUE`s whose values are written as in `--param`."""
    if len(words) == 1 and "=" not in words[0]:
        return words[0]
    return named_values(words, "--baseline", "lr=1e-4")


def compare_folders(runs: Sequence[str], metric: str, table: str | None, out: Path | None, as_json: bool) -> None:
    file_format = _choose_format(table, out, as_json, may_be_html=False)
    views = {name: RunView(RunFolder(path)) for name, path in _named_runs(runs).items()}
    pairs = runs_table(views, metric)
    document, first = {"metric": metric, "comparison": pairs.rows}, next(iter(views.values()))
    _print_or_write(pairs, readable_runs(views, pairs, metric), document, file_format, out, first.folder)


def _named_runs(words: Sequence[str]) -> dict[str, str]:
    """Maps names to folders. A run without a name is called as its folder, or by its path if folders clash."""
    if len(words) < 2:
        raise ArgumentError("Give two or more runs. For the configs of one: foldrunner report RUN --compare METRIC")
    folder_names = [RunFolder(word).path.name for word in words]
    runs = {}
    for word, folder_name in zip(words, folder_names, strict=True):
        name, equals, path = word.partition("=")
        if not (name and equals) or Path(word).exists():  # a folder may be called lr=0.1
            name, path = (folder_name if folder_names.count(folder_name) == 1 else word), word
        if name in runs:
            raise ArgumentError(f"Two runs are called {name!r}. Name them, as in ours=runs/new baseline=runs/old.")
        runs[name] = path
    return runs


def track_run(folder: Path, trackers: list[str], has_other_options: bool) -> None:
    if has_other_options:
        raise ArgumentError("--track sends the run, and writes no report or table. Give it alone.")
    for line in send_run(RunFolder(folder), Options(track=read_option("track", trackers)).track):
        _print(f"{line}\n")


def _choose_format(table: str | None, out: Path | None, as_json: bool, may_be_html: bool) -> str:
    """Chooses the output's format by `--table`, then `--json`, then the ending of `--out`."""
    if table is not None and as_json:
        raise ArgumentError("--table and --json each name a format. Give one of them.")
    given = None if table is None else choice(table.lower(), "--table", FORMATS)
    if as_json and not may_be_html:
        given = "json"
    if out is None:
        return given or ("html" if may_be_html else "terminal")
    chosen = format_of_file(out, given) or ("html" if may_be_html and not out.suffix else None)
    if chosen is None or (chosen == "html" and not may_be_html):
        endings = (".html, " if may_be_html else "") + ".csv, .md, .tex or .json"
        raise ArgumentError(f"The name {out.name!r} does not tell the format. End it in {endings}, or add --table.")
    return chosen


def _print_or_write(
    in_full: Table, readable: Readable, document: dict[str, Any], file_format: str, out: Path | None, run: RunFolder
) -> None:
    if file_format == "terminal":
        headings = [header for header in readable.headers[: readable.text_columns] if header in ("a", "b", "config")]
        terminal().print(TerminalTable(readable.headers, readable.rows, headings=headings))
        return
    text = json_text(document) if file_format == "json" else formatted(file_format, in_full, readable)
    _print(text if out is None else f"Wrote {write_export(out, text, run)}\n")


def _print(text: str) -> None:
    sys.stdout.write(printable(text) if sys.stdout.isatty() else text)
