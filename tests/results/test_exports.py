import csv
import html
import io
import json
import re
from pathlib import Path

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from support.stored import scored

from foldrunner import FoldrunnerWarning
from foldrunner.cli.report import make_report
from foldrunner.errors import ArgumentError, FolderError

SCORES = {"unet": [0.8, 0.9, 0.85], "vnet": [-2e-5, -1e-5, -3e-5]}


def report(table=None, compare=None, out=None, as_json=False):
    make_report(folder=Path("run"), table=table, compare=compare, out=out and Path(out), as_json=as_json)


def test_csv_holds_the_tables_in_full():
    run = scored(SCORES).run
    assert run.export("csv", "paper/summary.csv") == Path("paper/summary.csv").read_text()
    pd.testing.assert_frame_equal(pd.read_csv("paper/summary.csv"), run.summary())
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(run.export("csv", compare="score"))), run.compare("score"))
    with pytest.raises(ArgumentError, match=r"csv.*markdown.*latex"):
        run.export("xlsx")


def test_markdown_and_latex_are_rounded_and_name_the_configs():
    run = scored(SCORES).run
    assert "| model=unet | score | 0.8500 | 0.0500 | [0.6536, 1.0464] | 3/3 |" in run.export("markdown")
    assert r"model=vnet & score & $-2 \times 10^{-5}$ & $1 \times 10^{-5}$ &" in run.export("latex")
    assert r"model=unet & model=vnet & $3$ & $0.8500$ &" in run.export("latex", compare="score")


def test_text_is_never_a_formula():
    names = ["=1+1", "@SUM(A1)", "\t-2+3", "a\r=1"]
    rows = list(csv.DictReader(io.StringIO(scored({name: [-1] for name in names}, "+m").run.export("csv"), newline="")))
    assert [row["params.model"] for row in rows] == ["'=1+1", "'@SUM(A1)", "'\t-2+3", "a\r=1"]
    assert [rows[0][name] for name in ("metric", "mean", "std")] == ["'+m", "-1.0", ""]


def test_text_is_never_markdown():
    name = r"a|b \| <img src=x> *c* _d_ `e` ![f](g) &amp; ~~h~~"
    text = scored({name: [1], "two\nlines": [2]}, "<i>").run.export("markdown")
    cells = re.findall(r"<td[^>]*>(.*?)</td>", MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text))
    assert len(cells) == 12 and not any("<" in cell for cell in cells)
    assert [html.unescape(cells[at]) for at in (0, 1, 6)] == [f"model={name}", "<i>", "model=two lines"]


def test_text_is_never_latex():
    text = scored({r"\input{x} 5% a_b & $#": [1], "^~[--\n\nz": [2]}).run.export("latex")
    assert r"model=\textbackslash{}input\{x\} 5\% a\_b \& \$\# & score" in text
    assert r"model=\textasciicircum{}\textasciitilde{}{[}-{}- z & score" in text


def test_the_command_writes_the_report_and_shows_text_as_it_is(project):
    scored({"[bold]a[/]\x1b[31m": [1, 2, 4], "b": [1, 1, None]})
    assert "report.html" in project.cli("report", "run").out
    assert "model=b" in Path("run/report.html").read_text()
    shown = project.cli("report", "run", "--compare", "score")
    assert re.search(r"model=\[bold\]a\[/\] +model=b +2 +0.5000", shown.out)
    assert "1 of 6" in shown.err and "\x1b" not in shown.out + shown.err


def test_the_commands_formats(capsys):
    run = scored(SCORES).run
    report(table="LaTeX")
    assert capsys.readouterr().out == run.export("latex")
    report(compare="score", as_json=True)
    assert json.loads(capsys.readouterr().out)["comparison"] == run.compare("score").to_dict("records")
    report(out="elsewhere.html", as_json=True)
    assert json.loads(capsys.readouterr().out)["report"] == str(Path("elsewhere.html").resolve())
    report(compare="score", out="pairs.md")
    assert Path("pairs.md").read_text() == run.export("markdown", compare="score")
    assert not Path("run/report.html").exists()


@pytest.mark.parametrize(
    ("given", "kind", "named"),
    [
        ({"table": "html"}, ArgumentError, "csv.*markdown.*latex"),
        ({"table": "csv", "as_json": True}, ArgumentError, "--table.*--json"),
        ({"compare": "dice"}, ArgumentError, "'dice'"),
        ({"compare": "score", "out": "pairs.txt"}, ArgumentError, "pairs.txt"),
        ({"out": "run"}, FolderError, "run .*folder"),
        ({"out": "run/foldrunner.json/report.html"}, FolderError, "foldrunner.json/report.html"),
        ({"out": "run/foldrunner.json"}, FolderError, "foldrunner.json"),
    ],
)
def test_the_command_refuses(given, kind, named):
    run = scored(SCORES).run
    with pytest.raises(kind, match=named):
        report(**given)
    assert run.ok  # its plan is whole


def test_an_exported_table_warns_of_leakage():
    scored(SCORES, allow_leakage=True, audit={"leaks": ["Fold 0 has 1 group on both sides."]})
    with pytest.warns(FoldrunnerWarning, match="1 group on both sides"):
        report(table="csv")
