"""Lays out the tables that are exported: the summary, comparisons and pooled scores, each in full and for people."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from foldrunner.core.options.checks import choice, spell, whole_number
from foldrunner.core.store.records import Config
from foldrunner.errors import ArgumentError, listing
from foldrunner.results.comparison import as_good_as_the_best, comparison_table
from foldrunner.results.formats import (
    FORMATS,
    Figures,
    Indented,
    Readable,
    escaped,
    format_of_file,
    formatted,
    write_export,
)
from foldrunner.results.methods import methods_paragraph
from foldrunner.results.pooled_table import Scores
from foldrunner.results.tables import Table, param_columns, ranked_configs, ranking, summary_table
from foldrunner.results.view import RunView

LAYOUTS = ("long", "wide", "methods")
FilePath = str | os.PathLike[str]
Cells = list[str | Figures]

_NOT_SHOWN = "n/a: too few scores, or no spread."


class Style:
    """Names and orders the configs, and rounds the numbers, as the caller wishes.

    Args:
        names: What to call parameter values, configs by their id, metrics and sets. Rows follow its order.
    """

    def __init__(self, view: RunView, names: Mapping[Any, str] | None = None, digits: int | None = None) -> None:
        if names is not None and not isinstance(names, Mapping):
            raise ArgumentError("names must map parameter values to what the rows are called, as in {'unet': 'U-Net'}.")
        self.digits = None if digits is None else whole_number(digits, "digits", least=0)
        self._given = {_key(key): str(name) for key, name in (names or {}).items()}
        self._places: dict[str, list[int]] = {}
        self.names = view.names
        if names:
            self.names = view.names | view.marked({config.id: self._name(view, config) for config in view.configs})
            if not any(self._places.values()) and not any(_key(name) in self._given for name in view.metric_names):
                raise ArgumentError(
                    f"names has no parameter value of this run, but {listing(map(repr, names))}. "
                    f"The configs are: {listing(view.names.values(), separator='; ')}."
                )

    def _name(self, view: RunView, config: Config) -> str:
        order, parts = list(self._given), []
        self._places[config.id] = []
        telling = {"": [config.id]} if _key(config.id) in self._given else view.telling(config)
        for name, values in telling.items():
            if len(values) == 1 and _key(values[0]) in self._given:
                self._places[config.id].append(order.index(_key(values[0])))
                parts.append(self.call(values[0]))
            else:
                parts.append(f"{name}={' or '.join(map(str, values))}")
        return ", ".join(parts) or view.labels.name(config)

    def call(self, value: Any) -> str:
        return self._given.get(_key(value), str(value))

    def ordered(self, rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        return sorted(rows, key=lambda row: self._places.get(row["config"]) or [len(self._given)])

    def figures(self, pattern: str, *values: float) -> Figures:
        return Figures(pattern, values, self.digits)

    def p_value(self, p: float) -> Figures:
        """Never rounds a p-value to 0, nor to so few decimals that it seems to cross 0.05."""
        digits = 4 if self.digits is None else max(self.digits, 3)
        if p < 10**-digits:
            return Figures("< {}", (10.0**-digits,), digits)
        return Figures("{}", (p,), digits)

    def in_full(self, table: Table) -> Table:
        """Applies the names and digits to a table that is written as CSV."""
        rows = [{column: self._rounded(column, value) for column, value in row.items()} for row in table.rows]
        if not self._given or "config" not in table.columns:
            return Table(table.columns, rows)
        named = [row | {"name": self.names[row["config"]]} for row in self.ordered(rows)]
        return Table(["config", "name", *table.columns[1:]], named)

    def _rounded(self, column: str, value: Any) -> Any:
        is_exact = self.digits is None or column in ("p", "p_holm") or column.startswith("params.")
        return value if is_exact or not isinstance(value, float) else round(value, self.digits)


def _key(value: Any) -> tuple[bool, Any]:
    """Makes a parameter's value fit for a lookup, in which `True` is not 1 and a list is its tuple."""
    if isinstance(value, (list, tuple)):
        return False, tuple(map(_key, value))
    return isinstance(value, bool), repr(value) if isinstance(value, dict) else value


def export(
    view: RunView,
    file_format: FilePath | None,
    path: FilePath | None,
    style: Style,
    *,
    layout: str,
    compare: str | None,
    scores: Scores | None,
) -> str:
    """Returns a table or the methods paragraph as text, and writes it to the file if there is one."""
    if path is None and (isinstance(file_format, os.PathLike) or "." in str(file_format)):
        file_format, path = None, file_format
    chosen = None if file_format is None else choice(file_format, "format", FORMATS)
    if path is not None:
        chosen = format_of_file(path, chosen)
        if chosen not in FORMATS:
            raise ArgumentError(
                f"The name {os.fspath(path)!r} tells no format of a table. End it in .csv, .md or .tex, or name the "
                "format, as in export('csv', 'table.txt'). For a page, see write_report()."
            )
    if layout == "methods" and compare is None:
        text = methods_text(view, chosen or "markdown", style, scores)
    else:
        text = formatted(chosen or "markdown", *tables_to_export(view, style, layout, compare, scores))
    if path is not None:
        write_export(path, text, view.folder)
    return text


def methods_text(view: RunView, file_format: str, style: Style, scores: Scores | None = None) -> str:
    if file_format not in ("markdown", "latex"):
        raise ArgumentError(f"{spell('layout', 'methods')} is a paragraph, for Markdown or LaTeX, not {file_format}.")
    return escaped(view.credentials.hide(methods_paragraph(view, style.names, style.call, scores)), file_format) + "\n"


def tables_to_export(
    view: RunView, style: Style, layout: str, compare: str | None = None, scores: Scores | None = None
) -> tuple[Table, Readable]:
    """Builds the summary, the comparison on the metric `compare`, or the pooled `scores`: in full, and for people."""
    is_wide = choice(layout, "layout", LAYOUTS) == "wide"
    if compare is not None:
        if scores or layout != "long":
            other = "scores" if scores else spell("layout", layout)
            raise ArgumentError(f"{spell('compare')} gives a row per pair of configs, so it does not go with {other}.")
        table = comparison_table(view, compare)
        sides = [[style.names[row[side]] for side in "ab"] for row in table.rows]
        readable = _readable_pairs(table, compare, sides, style)
    elif scores:
        table = scores.table
        readable = _wide_scores(view, scores, style) if is_wide else _long_scores(view, scores, style)
    else:
        summary = summary_table(view)
        table = _wide(view, summary) if is_wide else summary
        readable = _wide_summary(view, summary, style) if is_wide else long_summary(summary, style)
    return style.in_full(table), readable


def _with_gaps_explained(table: Readable, explanation: str = _NOT_SHOWN) -> Readable:
    if any(str(cell) == "n/a" for row in table.rows for cell in row[table.text_columns :]):
        return replace(table, note=f"{table.note} {explanation}")
    return table


# The summary


def long_summary(summary: Table, style: Style) -> Readable:
    rows: list[Cells] = []
    for row in style.ordered(summary.rows):
        done = Figures("{}/{}", (row["done"], row["planned"]))
        rows.append(
            [
                style.names[row["config"]],
                style.call(row["metric"]),
                style.figures("{}", row["mean"]),
                style.figures("{}", row["std"]),
                style.figures("[{}, {}]", row["ci_low"], row["ci_high"]),
                f"{done}, pruned" if row["pruned"] else done,
            ]
        )
    headers = ["config", "metric", "mean", "std", "95% interval", "done"]
    note = "Intervals are over the splits, with Nadeau and Bengio's correction."
    return _with_gaps_explained(Readable(headers, rows, text_columns=2, note=note))


def _wide(view: RunView, summary: Table) -> Table:
    """Turns the summary into a row per config, with columns for each metric."""
    rows = {config.id: {"config": config.id, **param_columns(view.params(config))} for config in ranked_configs(view)}
    columns = ["config", *(name for name in summary.columns if name.startswith("params."))]
    for row in summary.rows:
        for figure in ("mean", "std", "done"):
            rows[row["config"]][f"{row['metric']}.{figure}"] = row[figure]
    columns += [f"{metric}.{figure}" for metric in view.metric_names for figure in ("mean", "std", "done")]
    return Table(columns, list(rows.values()))


def _bold_configs(view: RunView, summary: Table) -> list[str]:
    """Returns the best config by the objective with those that tie with it, unless all do."""
    objective = view.selection.objective
    if objective not in view.metric_names:
        return []
    rows = ranking(view, [row for row in summary.rows if row["metric"] == objective], objective)
    ranked = [row["config"] for row in rows if not row["pruned"]]
    bold = as_good_as_the_best(view, ranked, objective) if ranked else []
    return bold if len(bold) < len(ranked) else []


def _wide_summary(view: RunView, summary: Table, style: Style) -> Readable:
    """Builds a paper's table: mean ± deviation for each config and metric."""
    bold, objective = _bold_configs(view, summary), view.selection.objective
    cells: dict[str, Cells] = {}
    for row in style.ordered(summary.rows):
        cell = replace(_mean_and_spread(row, style), is_bold=row["metric"] == objective and row["config"] in bold)
        cells.setdefault(row["config"], [style.names[row["config"]]]).append(cell)
    notes = ["Mean ± standard deviation over the splits."]
    if bold:
        notes.append(
            f"Bold: the {'highest' if view.selection.mode == 'max' else 'lowest'} {style.call(objective)}, and any "
            "that does not differ from it (corrected paired t-test, Holm, 5%)."
        )
    if any(0 < row["done"] < row["planned"] for row in summary.rows):
        notes.append("(a/b): only a of b splits are done" + (", as the config was pruned." if view.pruned else "."))
    headers = ["config", *map(style.call, view.metric_names)]
    return Readable(headers, list(cells.values()), text_columns=1, note=" ".join(notes))


def _mean_and_spread(row: Mapping[str, Any], style: Style) -> Figures:
    share = f" ({row['done']}/{row['planned']})" if row["done"] < row["planned"] else ""
    if math.isnan(row["std"]):
        return style.figures("{}" + share, row["mean"])
    digits = style.digits
    if digits is None and 0.01 <= abs(row["mean"]) < 1000:  # such a mean has four decimals, and so has its deviation
        digits = 4
    return Figures("{} ± {}" + share, (row["mean"], row["std"]), digits)


# Comparisons


def readable_runs(views: Mapping[str, RunView], pairs: Table, metric: str) -> Readable:
    def name(run: str, config: str) -> str:
        view = views[run]
        is_plain = len(view.configs) == 1 and not view.mixed
        return run if is_plain else f"{run}: {view.names[config]}"

    sides = [[name(row[f"{side}_run"], row[side]) for side in "ab"] for row in pairs.rows]
    return _readable_pairs(pairs, metric, sides, Style(next(iter(views.values()))))


def _readable_pairs(pairs: Table, metric: str, names: list[list[str]], style: Style) -> Readable:
    rows: list[Cells] = []
    for row, sides in zip(pairs.rows, names, strict=True):
        figures = [style.figures("{}", row[name]) for name in ("n", "difference", "t")]
        rows.append([*sides, *figures, style.p_value(row["p"]), style.p_value(row["p_holm"])])
    headers = ["a", "b", "n", f"difference in {style.call(metric)}", "t", "p", "p (Holm)"]
    return _with_gaps_explained(Readable(headers, rows, 2, "a minus b, by the corrected paired t-test over n splits."))


# Pooled scores


def _with_interval(style: Style, value: float, low: float, high: float) -> Figures:
    return style.figures("{}", value) if math.isnan(low) else style.figures("{} [{}, {}]", value, low, high)


def _difference_cells(row: Mapping[str, Any], style: Style) -> Cells:
    difference = _with_interval(style, row["difference"], row["difference_low"], row["difference_high"])
    return [difference, style.p_value(row["p_holm"])]


def _config_name(view: RunView, config: str, style: Style) -> str:
    return style.names[config] + (" (pruned)" if config in view.pruned else "")


def _note_on_scores(scores: Scores, style: Style) -> str:
    note = f"{style.call(scores.metric)} with its 95% interval, from a bootstrap of {scores.unit}."
    if scores.is_compared:
        baseline = style.names.get(scores.baseline or "", "the baseline")
        note += f" Differences are from {baseline}, on the same draws; p is two-sided, with Holm's adjustment."
    return note


def _why_not_shown(scores: Scores) -> str:
    scored = [row for row in scores.table.rows if row["n"]]
    if len(scored) == len(scores.table.rows):
        return _NOT_SHOWN
    too_few = ", too few scores, or no spread" if any(math.isnan(row["ci_low"]) for row in scored) else ""
    return f"n/a: predictions are missing or unusable{too_few}."


def _long_scores(view: RunView, scores: Scores, style: Style) -> Readable:
    rows: list[Cells] = []
    for row in style.ordered(scores.table.rows):
        cells: Cells = [_config_name(view, row["config"], style), *map(style.call, scores.part(row))]
        cells += [style.figures("{}", row["value"]), style.figures("[{}, {}]", row["ci_low"], row["ci_high"])]
        cells.append(style.figures("{}", row["n"]))
        if scores.is_compared:
            cells += ["", ""] if row["config"] == scores.baseline else _difference_cells(row, style)
        rows.append(cells)
    headers = ["config", *scores.by, style.call(scores.metric), "95% interval", "cases"]
    headers += ["difference", "p (Holm)"] if scores.is_compared else []
    table = Readable(headers, rows, 1 + len(scores.by), _note_on_scores(scores, style))
    return _with_gaps_explained(table, _why_not_shown(scores))


def _wide_scores(view: RunView, scores: Scores, style: Style) -> Readable:
    """Builds a paper's table: a row per config, and a column per set or level.

    So that it fits a page, differences get rows of their own, and levels that outnumber the configs become the rows.
    """
    found = {(row["config"], scores.part(row)): row for row in style.ordered(scores.table.rows)}
    configs = {config: _config_name(view, config, style) for config, _ in found}
    parts = {part: _part_title(part or (scores.metric,), rows, style) for part, rows in scores.parts().items()}

    def entry(config: str, part: tuple[Any, ...]) -> Cells:
        """Returns the score, its difference and its p-value."""
        row = found.get((config, part))
        score = "n/a" if row is None else _with_interval(style, row["value"], row["ci_low"], row["ci_high"])
        if not scores.is_compared or config == scores.baseline:
            return [score, "", ""]
        return [score, "n/a", "n/a"] if row is None else [score, *_difference_cells(row, style)]

    if len(parts) > len(configs) and set(scores.by) - {"test"}:
        headers = [", ".join(style.call(name) for name in scores.by if name != "test"), *configs.values()]
        blocks = [(title, [entry(config, part) for config in configs]) for part, title in parts.items()]
    else:
        headers = ["config", *parts.values()]
        blocks = [(name, [entry(config, part) for part in parts]) for config, name in configs.items()]
    rows: list[Cells] = []
    for title, entries in blocks:
        labels: Cells = [title, Indented("difference"), Indented("p (Holm)")]
        rows += [list(line) for line in zip(labels, *entries, strict=True) if any(line[1:])]
    return _with_gaps_explained(Readable(headers, rows, 1, _note_on_scores(scores, style)), _why_not_shown(scores))


def _part_title(part: tuple[Any, ...], rows: Sequence[Mapping[str, Any]], style: Style) -> str:
    title = ", ".join(dict.fromkeys(map(style.call, part)))  # a set may be called as its only site is
    count = max(row["n"] for row in rows)
    return f"{title} (n = {count:,})" if count else title
