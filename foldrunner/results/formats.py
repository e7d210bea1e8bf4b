"""Writes a table as CSV, Markdown or LaTeX, and tells the format from a file's name.

Names come from the user, so each format escapes them: none may turn into a formula, markup or a command.
"""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import math
import os
import re
import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foldrunner.core.options.safe_text import printable, without_formula
from foldrunner.core.options.units import format_number
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.output import write_text
from foldrunner.errors import ArgumentError, FolderError
from foldrunner.results.tables import Table

FORMATS = ("csv", "markdown", "latex")
ENDINGS = {".csv": "csv", ".md": "markdown", ".tex": "latex", ".json": "json", ".html": "html", ".htm": "html"}
_OTHER_ENDINGS = (".xlsx", ".xls", ".ods", ".docx", ".doc", ".pdf", ".tsv", ".parquet", ".png")
# How a table, the methods paragraph, JSON and the report begin.
_OWN_BEGINNING = re.compile(
    r'config,|a,b,n,|\| |\\begin\{tabular\}|We evaluated |\{\s+"(summary|metric)"|<!DOCTYPE.*foldrunner report|$',
    re.DOTALL,
)
_NARROWEST_NOTE = 45  # characters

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
        "±": r"$\pm$",
    }
)


@dataclass(frozen=True)
class Figures:
    """A cell of numbers, which unlike text is set as mathematics. `pattern` has a `{}` for each."""

    pattern: str
    values: tuple[float, ...]
    digits: int | None = None  # decimals; by default as many as suit each number
    is_bold: bool = False

    def __str__(self) -> str:
        if any(map(math.isnan, self.values)):
            return "n/a"
        return self.pattern.format(*map(self._rounded, self.values))

    def _rounded(self, value: float) -> str:
        if isinstance(value, int):
            return str(value)
        return format_number(value) if self.digits is None else f"{value:.{self.digits}f}"


class Indented(str):
    """The name of a row that belongs to the row above."""


@dataclass(frozen=True)
class Readable:
    """A table for people: configs by name, and rounded numbers."""

    headers: list[str]
    rows: list[list[str | Figures]]
    text_columns: int  # those that come first; the others hold numbers
    note: str | None = None


def format_of_file(path: str | os.PathLike[str], given: str | None) -> str | None:
    """Returns the given format, or else that of the file's ending. Refuses a format that the ending belies."""
    name, ending = Path(path).name, Path(path).suffix.lower()
    if ending in _OTHER_ENDINGS:
        raise ArgumentError(f"{name!r} cannot be written: end it in .csv, which spreadsheets open, .md or .tex.")
    if given is not None and ENDINGS.get(ending, given) != given:
        raise ArgumentError(f"{name!r} is named as a file of {ENDINGS[ending]}, but the format is {given}. Change one.")
    return given or ENDINGS.get(ending)


def write_export(path: str | os.PathLike[str], text: str, run: RunFolder) -> Path:
    """Writes a table. One that is there, and not as this run exported it, may have been edited, so a copy stays."""
    if target := earlier_export(path):
        earlier = target.read_text(encoding="utf-8", errors="replace")
        if earlier.strip() and earlier != text and not run.export_record(earlier).exists():
            copies = (target.with_name(f"{target.name}.{number}.bak") for number in itertools.count(1))
            try:
                shutil.copy2(target, next(copy for copy in copies if not copy.exists()))
            except OSError as error:
                raise FolderError(f"Cannot keep a copy of {path}, so it is left alone: {error.strerror}.") from None
    written = write_text(path, text)
    with contextlib.suppress(OSError):  # the run may be another user's
        run.export_record(text).parent.mkdir(exist_ok=True)
        run.export_record(text).touch()
    return written


def earlier_export(path: str | os.PathLike[str]) -> Path | None:
    """Returns the export that writing to `path` would replace. Refuses any other file, such as a paper."""
    target = Path(path).expanduser()
    if not (target.is_file() and os.access(target, os.R_OK)):
        return None
    with target.open(encoding="utf-8", errors="replace") as file:
        if not _OWN_BEGINNING.match(file.read(1000).strip()):
            raise FolderError(f"{path} is no earlier export, so it is left alone. Name another file, or delete it.")
    return target


def formatted(file_format: str, in_full: Table, readable: Readable) -> str:
    """Writes the full table as CSV, or the readable one as Markdown or LaTeX."""
    if file_format == "csv":
        return as_csv(in_full)
    return _as_markdown(readable) if file_format == "markdown" else _as_latex(readable)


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


def escaped(text: str, file_format: str) -> str:
    """Returns text as one line that Markdown or LaTeX shows as it is."""
    line = " ".join(printable(text).split())
    if file_format == "markdown":
        return line.translate(_MARKDOWN)
    return re.sub("-(?=-)", "-{}", line.translate(_LATEX))  # two hyphens would become a dash


def _as_markdown(table: Readable) -> str:
    def cell(value: str | Figures) -> str:
        if isinstance(value, str):
            return escaped(value, "markdown")
        return f"**{value}**" if value.is_bold else str(value)

    rule = [":--" if column < table.text_columns else "--:" for column in range(len(table.headers))]
    lines = [map(cell, table.headers), rule, *(map(cell, row) for row in table.rows)]
    text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"{text}\n{cell(table.note)}\n" if table.note else text


def _latex_cell(value: str | Figures) -> str:
    if isinstance(value, str):
        return (r"\quad " if isinstance(value, Indented) else "") + escaped(value, "latex")
    text = str(value)
    if text == "n/a":
        return text
    with_powers = re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", text)
    spaced = re.sub(r" (?=[\[(])", r"\\ ", with_powers)  # mathematics drops a plain space
    formula = "$" + spaced.replace("inf", r"\infty").replace("±", r"\pm") + "$"
    return rf"{{\boldmath\textbf{{{formula}}}}}" if value.is_bold else formula


def _as_latex(table: Readable) -> str:
    columns = "l" * table.text_columns + "r" * (len(table.headers) - table.text_columns)
    rows: list[Sequence[str | Figures]] = [table.headers, *table.rows]
    head, *body = (" & ".join(map(_latex_cell, row)) + r" \\" for row in rows)
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", head, r"\hline", *body, r"\hline"]
    # The note is wrapped here: without a package, LaTeX would widen the table to fit it.
    width = sum(max(len(str(cell)) for cell in column) + 2 for column in zip(*rows, strict=True))
    for line in textwrap.wrap(table.note or "", max(width, _NARROWEST_NOTE)):
        lines.append(rf"\multicolumn{{{len(columns)}}}{{l}}{{\footnotesize {_latex_cell(line)}}} \\")
    return "\n".join([*lines, r"\end{tabular}"]) + "\n"
