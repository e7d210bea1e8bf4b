"""Exports the summary and the comparison as CSV, Markdown and LaTeX.

Names come from the user, so each format escapes them: none may turn into a formula, markup or a command.
"""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from foldrunner.errors import ArgumentError
from foldrunner.options.checks import choice
from foldrunner.options.units import format_number
from foldrunner.results.comparison import comparison_table
from foldrunner.results.tables import Table, summary_table
from foldrunner.results.view import RunView
from foldrunner.safe_text import printable, without_formula

FORMATS = ("csv", "markdown", "latex")

_MARKDOWN = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"} | {mark: f"\\{mark}" for mark in "\\`*_[]|~$"})
_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "{}$&#_%"}
    | {mark: f"{{{mark}}}" for mark in "[]*"}  # at the start of a row they would be arguments of \\
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
    }
)


@dataclass(frozen=True)
class Figures:
    """A cell of numbers, which unlike text is set as mathematics. `pattern` has a `{}` for each."""

    pattern: str
    values: tuple[float, ...]

    def __str__(self) -> str:
        if any(map(math.isnan, self.values)):
            return "n/a"
        return self.pattern.format(
            *(value if isinstance(value, int) else format_number(value) for value in self.values)
        )


@dataclass(frozen=True)
class Readable:
    """A table for people: configs by name, and rounded numbers."""

    headers: list[str]
    rows: list[list[str | Figures]]
    text_columns: int  # those that come first; the others hold numbers


def export_table(view: RunView, file_format: str, compare: str | None = None) -> str:
    if "." in str(file_format):
        raise ArgumentError(f"The format comes first, and then the file, as in export('latex', {str(file_format)!r}).")
    choice(file_format, "format", FORMATS)
    if file_format == "csv":
        return _as_csv(summary_table(view) if compare is None else comparison_table(view, compare))
    readable = readable_summary(view) if compare is None else readable_comparison(view, compare)
    return _as_markdown(readable) if file_format == "markdown" else _as_latex(readable)


def _figure(value: float) -> Figures:
    return Figures("{}", (value,))


def readable_summary(view: RunView) -> Readable:
    rows: list[list[str | Figures]] = [
        [
            view.names[row["config"]],
            row["metric"],
            _figure(row["mean"]),
            _figure(row["std"]),
            Figures("[{}, {}]", (row["ci_low"], row["ci_high"])),
            Figures("{}/{}", (row["done"], row["planned"])),
        ]
        for row in summary_table(view).rows
    ]
    return Readable(["config", "metric", "mean", "std", "95% interval", "done"], rows, text_columns=2)


def readable_comparison(view: RunView, metric: str) -> Readable:
    rows: list[list[str | Figures]] = [
        [
            *(view.names[row[side]] for side in "ab"),
            *(_figure(row[name]) for name in ("n", "difference", "t", "p", "p_holm")),
        ]
        for row in comparison_table(view, metric).rows
    ]
    return Readable(["a", "b", "n", f"difference in {metric}", "t", "p", "p (Holm)"], rows, text_columns=2)


def _as_csv(table: Table) -> str:
    def cell(value: Any) -> Any:
        return "" if isinstance(value, float) and math.isnan(value) else without_formula(value)

    lines = []
    body = [[row.get(name) for name in table.columns] for row in table.rows]
    rows: list[list[Any]] = [table.columns, *body]
    for row in rows:
        line = io.StringIO()
        csv.writer(line).writerow(map(cell, row))  # its own line end makes it quote both \r and \n
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


def _as_markdown(table: Readable) -> str:
    def cell(value: str | Figures) -> str:
        return str(value) if isinstance(value, Figures) else _one_line(value).translate(_MARKDOWN)

    rule = [":--" if column < table.text_columns else "--:" for column in range(len(table.headers))]
    lines = [map(cell, table.headers), rule, *(map(cell, row) for row in table.rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _latex_cell(value: str | Figures) -> str:
    if isinstance(value, str):
        return re.sub("-(?=-)", "-{}", _one_line(value).translate(_LATEX))  # two hyphens would become a dash
    text = str(value)
    if text == "n/a":
        return text
    with_powers = re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", text)
    return "$" + with_powers.replace("inf", r"\infty") + "$"


def _as_latex(table: Readable) -> str:
    columns = "l" * table.text_columns + "r" * (len(table.headers) - table.text_columns)
    rows: list[Sequence[str | Figures]] = [table.headers, *table.rows]
    head, *body = (" & ".join(map(_latex_cell, row)) + r" \\" for row in rows)
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n".join(lines) + "\n"
