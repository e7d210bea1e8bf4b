"""Writes a table as CSV, Markdown or LaTeX.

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

from foldrunner.core.options.safe_text import printable, without_formula
from foldrunner.core.options.units import format_number
from foldrunner.results.tables import Table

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
    is_bold: bool = False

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
    note: str | None = None


def formatted(file_format: str, in_full: Table, readable: Readable) -> str:
    if file_format == "csv":
        return as_csv(in_full)
    return as_markdown(readable) if file_format == "markdown" else as_latex(readable)


def as_csv(table: Table) -> str:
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


def as_markdown(table: Readable) -> str:
    def cell(value: str | Figures) -> str:
        if isinstance(value, str):
            return _one_line(value).translate(_MARKDOWN)
        return f"**{value}**" if value.is_bold else str(value)

    rule = [":--" if column < table.text_columns else "--:" for column in range(len(table.headers))]
    lines = [map(cell, table.headers), rule, *(map(cell, row) for row in table.rows)]
    text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"{text}\n{cell(table.note)}\n" if table.note else text


def _latex_cell(value: str | Figures) -> str:
    if isinstance(value, str):
        return re.sub("-(?=-)", "-{}", _one_line(value).translate(_LATEX))  # two hyphens would become a dash
    text = str(value)
    if text == "n/a":
        return text
    with_powers = re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", text)
    formula = "$" + with_powers.replace("inf", r"\infty").replace("±", r"\pm") + "$"
    return rf"{{\boldmath\textbf{{{formula}}}}}" if value.is_bold else formula


def as_latex(table: Readable) -> str:
    columns = "l" * table.text_columns + "r" * (len(table.headers) - table.text_columns)
    rows: list[Sequence[str | Figures]] = [table.headers, *table.rows]
    head, *body = (" & ".join(map(_latex_cell, row)) + r" \\" for row in rows)
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
    if table.note:  # it is for the author, not for the paper
        lines.insert(1, f"% {_one_line(table.note)}")
    return "\n".join(lines) + "\n"
