"""Exports tables: in full as CSV, and rounded, with configs by name, as Markdown or LaTeX.

Names come from the user, so each format escapes them: none may turn into a formula, markup or a command.
"""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from foldrunner.core.options.checks import choice, spell
from foldrunner.core.options.safe_text import printable, without_formula
from foldrunner.core.options.units import format_number
from foldrunner.errors import ArgumentError
from foldrunner.results.comparison import comparison_table
from foldrunner.results.metric_names import note_on_intervals
from foldrunner.results.tables import Table, competing_rows, param_columns, rankable_rows, ranked_configs, summary_table
from foldrunner.results.view import RunView

LAYOUTS = ("long", "wide")
_TEST_COLUMNS = ("n", "difference", "t", "p", "p_holm")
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


def export_table(view: RunView, file_format: str, compare: str | None = None, layout: str = "long") -> str:
    if "." in str(file_format):
        raise ArgumentError(f"The format comes first, and then the file, as in export('latex', {str(file_format)!r}).")
    choice(file_format, "format", FORMATS)
    return formatted(file_format, *tables_to_export(view, compare, layout))


def tables_to_export(view: RunView, compare: str | None, layout: str) -> tuple[Table, Readable]:
    """Builds the summary, or the comparison on the metric `compare`, both in full and rounded for people."""
    is_wide = choice(layout, "layout", LAYOUTS) == "wide"
    if compare is not None:
        if is_wide:
            raise ArgumentError(f"{spell('layout', layout)} is for the summary. A comparison has a row per pair.")
        pairs = comparison_table(view, compare)
        return pairs, _readable_comparison(view, pairs, compare)
    summary = summary_table(view)
    if is_wide:
        return _wide(view, summary), _readable_wide(view, summary)
    return summary, readable_summary(view, summary)


def _figure(value: float) -> Figures:
    return Figures("{}", (value,))


def _interval(row: Mapping[str, Any]) -> Figures:
    return Figures("[{}, {}]", (row["ci_low"], row["ci_high"]))


def _share_done(row: Mapping[str, Any]) -> str | Figures:
    share = Figures("{}/{}", (row["done"], row["planned"]))
    return f"{share}, pruned" if row["pruned"] else share


def readable_summary(view: RunView, summary: Table) -> Readable:
    rows: list[list[str | Figures]] = [
        [
            view.names[row["config"]],
            row["metric"],
            _figure(row["mean"]),
            _figure(row["std"]),
            _interval(row),
            _share_done(row),
        ]
        for row in summary.rows
    ]
    headers = ["config", "metric", "mean", "std", "95% interval", "done"]
    return Readable(headers, rows, text_columns=2, note=note_on_intervals(summary.rows))


def _wide(view: RunView, summary: Table) -> Table:
    """Turns the summary into a row per config, with columns for each metric."""
    rows = {config.id: {"config": config.id, **param_columns(view.params(config))} for config in ranked_configs(view)}
    columns = ["config", *(name for name in summary.columns if name.startswith("params."))]
    for row in summary.rows:
        for figure in ("mean", "std", "done"):
            rows[row["config"]][f"{row['metric']}.{figure}"] = row[figure]
    columns += [f"{metric}.{figure}" for metric in view.metric_names for figure in ("mean", "std", "done")]
    return Table(columns, list(rows.values()))


def _readable_wide(view: RunView, summary: Table) -> Readable:
    """Builds a paper's table: mean ± deviation for each config and metric, with the best in bold."""
    cells: dict[str, list[str | Figures]] = {config.id: [view.names[config.id]] for config in ranked_configs(view)}
    lowest = []
    for metric in view.metric_names:
        rows = [row for row in summary.rows if row["metric"] == metric]
        rankable = rankable_rows(view, competing_rows(view, rows, metric))
        means = {row["config"]: row["mean"] for row in rankable}
        pick = min if view.is_lower_better(metric) else max
        best = pick(means.values(), default=None) if len(rows) > 1 else None
        if best is not None and pick is min:
            lowest.append(metric)
        for row in rows:
            is_best = best is not None and means.get(row["config"]) == best
            cells[row["config"]].append(_mean_and_spread(row, is_best))
    notes = ["Mean ± standard deviation over the splits."]
    if len(cells) > 1:
        notes.append("Bold is the highest mean" + (f", and for {', '.join(lowest)} the lowest." if lowest else "."))
    if any(0 < row["done"] < row["planned"] for row in summary.rows):
        notes.append("(a/b): only a of b splits are done" + (", as the config was pruned." if view.pruned else "."))
    return Readable(["config", *view.metric_names], list(cells.values()), text_columns=1, note=" ".join(notes))


def _mean_and_spread(row: Mapping[str, Any], is_best: bool) -> Figures:
    pattern, values = "{}", [row["mean"]]
    if not math.isnan(row["std"]):
        if 0.01 <= abs(row["mean"]) < 1000:  # such a mean has four decimals, and the deviation gets as many
            pattern += f" ± {row['std']:.4f}"
        else:
            pattern += " ± {}"
            values.append(row["std"])
    if row["done"] < row["planned"]:
        pattern += f" ({row['done']}/{row['planned']})"
    return Figures(pattern, tuple(values), is_best)


def _readable_comparison(view: RunView, pairs: Table, metric: str) -> Readable:
    return _readable_pairs(pairs, metric, [[view.names[row[side]] for side in "ab"] for row in pairs.rows])


def readable_runs(views: Mapping[str, RunView], pairs: Table, metric: str) -> Readable:
    def name(run: str, config: str) -> str:
        view = views[run]
        is_plain = len(view.configs) == 1 and not view.mixed
        return run if is_plain else f"{run}: {view.names[config]}"

    return _readable_pairs(
        pairs, metric, [[name(row[f"{side}_run"], row[side]) for side in "ab"] for row in pairs.rows]
    )


def _readable_pairs(pairs: Table, metric: str, names: list[list[str]]) -> Readable:
    rows: list[list[str | Figures]] = []
    for row, sides in zip(pairs.rows, names, strict=True):
        rows.append([*sides, *(_figure(row[name]) for name in _TEST_COLUMNS)])
    return Readable(["a", "b", "n", f"difference in {metric}", "t", "p", "p (Holm)"], rows, text_columns=2)


def readable_pooled(view: RunView, pooled: Table, metric: str) -> Readable:
    by = pooled.columns[1 : pooled.columns.index("value")]
    rows: list[list[str | Figures]] = []
    for row in pooled.rows:
        levels = ["missing" if row[name] is None else str(row[name]) for name in by]
        name = view.names[row["config"]] + (" (pruned)" if row["config"] in view.pruned else "")
        rows.append([name, *levels, _figure(row["value"]), _interval(row), _figure(row["n"])])
    return Readable(["config", *by, metric, "95% interval", "cases"], rows, text_columns=1 + len(by))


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
    """Writes the full table as CSV, or the readable one as Markdown or LaTeX."""
    if file_format == "csv":
        return _as_csv(in_full)
    return _as_markdown(readable) if file_format == "markdown" else _as_latex(readable)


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


def _as_latex(table: Readable) -> str:
    columns = "l" * table.text_columns + "r" * (len(table.headers) - table.text_columns)
    rows: list[Sequence[str | Figures]] = [table.headers, *table.rows]
    head, *body = (" & ".join(map(_latex_cell, row)) + r" \\" for row in rows)
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
    if table.note:  # it is for the author, not for the paper
        lines.insert(1, f"% {_one_line(table.note)}")
    return "\n".join(lines) + "\n"
