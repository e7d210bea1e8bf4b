import html
import math
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.inside import GIB
from support.predicted import predicted
from support.stored import StoredRun, scored

from foldrunner import FoldrunnerWarning, run_folds
from foldrunner.core.store.records import Selection
from foldrunner.errors import ArgumentError
from foldrunner.memory.timeline import Timeline, write_timeline
from foldrunner.results.report import write_report
from foldrunner.results.report.charts import Axis, thinned
from foldrunner.results.view import RunView


def sections(run):
    """The report's markup by section. `top` is what comes before the first."""
    top, *rest = re.split(r'<h2 id="(\w+)">', run.write_report().read_text(encoding="utf-8"))
    return SimpleNamespace(top=top, **dict(zip(rest[::2], rest[1::2], strict=True)))


def paths(markup, style):
    found = re.findall(rf'<path class="{style}" d="([^"]*)"', markup)
    return [[(float(x), float(y)) for x, y in re.findall(r"([\d.]+),([\d.]+)", path)] for path in found]


def test_the_report_of_a_real_run():
    def train(trial):
        for epoch in range(3):
            trial.report(epoch, loss=1 / (epoch + 1))
        print("last words")
        return {"dice": 1 / trial.fold}

    cases = [{"patient": "P7", "scan": scan} for scan in range(2)]
    with pytest.warns(FoldrunnerWarning):
        run = run_folds(train, cases, cv=[([0], [1]), ([1], [0])], groups="patient", allow_leakage=True, n_jobs=2)
    assert run.write_report() == run.dir / "report.html"
    page = sections(run)
    assert "Leakage" in page.top and "P7" not in page.top and "1 of 2 trials" in page.top
    assert "allow_leakage=True" in page.audit and "val groups" in page.audit
    assert [len(paths(page.curves, style)[0]) for style in ("c0", "c0 broken")] == [3, 3]
    assert "last words" in page.failures and "ZeroDivisionError" in page.failures
    assert page.schedule.count("<rect") == 2
    assert "Leakage" in run._repr_html_() and "<td>1/2</td>" in run._repr_html_()


def test_configs_are_ranked_with_dots_and_intervals():
    scores = {"low": [1, 2, 3], "partial": [9, 9, None], "high": [4, 5, 9], "nan": [1, math.nan, math.inf]}
    ranking = sections(scored(scores, "dice", selection=Selection("dice", "max")).run).ranking
    ranks = re.findall(r'>(\S+)</td><td class="name".*?model=(\w+)', ranking)
    assert [name for _, name in ranks] == ["high", "low", "partial", "nan"] and ">nan<" in ranking
    assert [rank.rpartition(">")[2] if rank[-1].isdigit() else None for rank, _ in ranks] == ["1", "2", None, None]
    four, five, nine = (x for x, _ in paths(ranking, "dots")[0])
    assert (nine - five) / (five - four) == pytest.approx(4, rel=0.02)
    assert paths(ranking, "mean")[0][0][0] == pytest.approx((four + five + nine) / 3, abs=0.1)
    assert paths(ranking, "interval")[0][0][0] < four

    ranking = sections(scored(scores, "fid", path="least", selection=Selection("fid", "min")).run).ranking
    assert "lowest first" in ranking and re.findall(r"model=(\w+)", ranking)[:2] == ["low", "high"]
    ranking = sections(scored(scores, "val_loss", path="unknown").run).ranking
    assert ">rank<" not in ranking and re.findall(r"model=(\w+)", ranking) == list(scores)


def test_a_figure_that_is_missing_is_not_shown_as_nan():
    assert "nan" not in sections(scored({"one": [1, None], "none": [None, None], "all": [1, 2]}).run).ranking


def test_a_curve_goes_on_after_a_restart_and_begins_anew_after_a_rerun():
    stored = StoredRun([{}], folds=1)
    stored.attempt(0, 0, "crashed", reports=[(step, {"loss": 1.0}) for step in range(4)])
    second = stored.attempt(0, 0, reports=[(step, {"loss": 0.0}) for step in range(2, 5)])
    (curve,) = paths(sections(stored.run).curves, "c0")
    assert [y == curve[0][1] for _, y in curve] == [True, True, False, False, False]

    second.trial.set_aside(second.trial.work, second)
    stored.attempt(0, 0)
    assert "<svg" not in sections(stored.run).curves


def test_memory_is_drawn_against_the_budget_with_its_diagnosis():
    stored = StoredRun([{}], folds=20)
    for fold in range(20):
        leaking = {"status": "gpu_oom", "diagnosis": "leak: 1 GiB a step"} if fold == 19 else {}
        timeline = Timeline(gpu_budget=4 * GIB)
        for second in range(5):
            timeline.add_outside(second, {"gpu": second * GIB if leaking else GIB})
        write_timeline(stored.attempt(0, fold, **leaking), timeline)
    memory = sections(stored.run).memory
    assert paths(memory, "used")[0][-1] == paths(memory, "budget")[0][-1]
    assert paths(memory, "used")[1][-1][1] > paths(memory, "budget")[1][-1][1]
    assert "leak: 1 GiB a step" in memory and "12 of 20 trials" in memory and "Host memory" not in memory


@pytest.mark.parametrize(
    ("readings", "drawn"), [([4] * 30 + [3, 1, 1, 0], 30), ([4, 4, 0], 2), ([4] * 10 + [1] * 20, 30), ([0], 0)]
)
def test_memory_is_not_drawn_to_plunge_as_the_process_exits(readings, drawn):
    stored, timeline = StoredRun([{}], folds=1), Timeline()
    for position, size in enumerate(readings):
        timeline.add_outside(position / 10, {"ram": size * GIB})
    write_timeline(stored.attempt(0, 0), timeline)
    memory = sections(stored.run).memory
    assert sum(map(len, paths(memory, "used"))) == drawn
    assert ("<h3>default <small>" in memory) == bool(drawn)


def test_cases_are_shown_by_site_with_the_worst_named():
    dice = [0.9] * 12 + [0.7] * 10 + [0.1, 0.3]
    columns = {
        "patient": [f"<P{number // 2}>" for number in range(24)],
        "name": [f"Surname{number // 2}" for number in range(24)],
        "ward": ["Psychiatry", "Oncology"] * 12,
        "site": ["<Oslo>"] * 12 + ["Lima"] * 12,
        "age": [20.5] * 23 + [None],
    }
    stored = predicted({"unet": dice}, columns=columns)
    run, manifest = (
        stored.run,
        replace(stored.folder.manifest(), audit={"columns": {"groups": "patient", "stratify": "site"}}),
    )
    stored.folder.write_manifest(manifest)
    assert "lowest and highest" in sections(run).cases
    stored.folder.write_manifest(replace(manifest, selection=Selection("dice", "max")))
    cases = sections(run).cases
    assert re.findall(r"case (\d+) \(patient &lt;P(\d+)&gt;", cases)[:3] == [("22", "11"), ("23", "11"), ("12", "6")]
    assert not re.search("Surname|Psychiatry", run.write_report().read_text())
    assert re.search(r"&lt;Oslo&gt;</td>.*?>12<.*?>0.9000<", cases) and re.search(r"Lima</td>.*?>0.6167<", cases)
    assert len(paths(cases, "outliers")[0]) == 2 and "by age" not in cases

    assert re.search(r"dice by age.*<td>missing</td>", run.write_report(by="age").read_text(), re.DOTALL)
    with pytest.raises(ArgumentError, match="'scanner'"):
        run.write_report(by="scanner")


def test_the_schedule_has_lanes_per_card_and_cuts_pauses():
    stored = StoredRun([{}], folds=3)
    stored.attempt(0, 0, started=1000, seconds=10, cards=["GPU-a"])
    stored.attempt(0, 1, "crashed", started=1005, seconds=5, cards=["GPU-a"])
    stored.attempt(0, 2, started=1000, seconds=5, cards=["GPU-b"])
    stored.attempt(0, 1, started=90_000, seconds=10, cards=["GPU-a", "GPU-b"])
    _, *cards = sections(stored.run).schedule.split("<figcaption>")
    bars = {
        card.removeprefix("node: ")[:5]: re.findall(r'<rect class="(\w+)" x="(\S+)" y="(\S+)" width="(\S+)"', card)
        for card in cards
    }
    assert bars == {
        "GPU-a": [("c0", "8.0", "0", "492.0"), ("c0", "500.0", "0", "492.0"), ("failed", "254.0", "18", "246.0")],
        "GPU-b": [("c0", "8.0", "0", "246.0"), ("c0", "500.0", "0", "492.0")],
    }


def test_text_stays_text_and_the_page_loads_nothing():
    def text(where):
        return f'{where}"><script>{{{{ 7 * 7 }}}}\ud800'

    audit = {"leaks": [text("leak")], "warnings": [text("warning")]}
    stored = StoredRun([{text("name"): text("value")}, {}], folds=2, audit=audit)
    stored.attempt(0, 0, metrics={text("metric"): 1}, cards=[text("card")], reports=[(0, {text("curve"): 1})])
    failed = stored.attempt(0, 1, "gpu_oom", error=text("error"), diagnosis=text("diagnosis"))
    failed.log.write_text(text("log"), errors="replace")
    view = RunView(stored.folder)
    object.__setattr__(view.manifest, "provenance", {"commit": text("commit")})

    page, cell = write_report(view).read_text(encoding="utf-8"), stored.run._repr_html_()
    for where in "leak warning name value metric card curve error diagnosis log commit".split():  # noqa: SIM905
        assert text(where)[:-1] in html.unescape(page)
    assert text("metric")[:-1] in html.unescape(cell.encode().decode())
    assert "<script" not in page + cell
    assert not re.search(r'src=|href="[^#]|url\(|@import', page)


def test_a_large_run_is_bounded_and_says_so():
    stored = StoredRun([{"size": size} for size in range(220)], folds=5, selection=Selection("m0", "max"))
    for config in range(220):
        for fold in range(5):
            error = "KeyError: rare" if config == 219 else "ValueError: common" if config < 20 else None
            metrics = {} if error else {f"m{number}": config for number in range(5)}
            status = "error" if error else "done"
            attempt = stored.attempt(config, fold, status, error=error, metrics=metrics, reports=[(0, {"loss": 1})])
            attempt.log.write_text("a line\n" * 100)
    page = sections(stored.run)
    assert "200 of 220 configs" in page.ranking and "size=218<" in page.ranking
    assert "60 of 1,100 trials" in page.curves and "1,000 of 1,100 trials" in page.trials
    assert [len(paths(page.curves, style)) for style in ("c broken lone", "c0 lone")] == [30, 5]
    assert "30 of 105 failed trials" in page.failures and "KeyError: rare" in page.failures
    assert Path("run/report.html").stat().st_size < 2 * 2**20


def test_a_run_that_has_not_begun_and_writers_at_once():
    run = StoredRun([{}], folds=2).run
    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(lambda _: run.write_report(), range(20)))
    assert "2 pending" in path.read_text() and path.read_text().endswith("</html>")
    assert not list(run.dir.glob(".*"))


def test_the_report_imports_nothing_heavy(project):
    scored({"a": [1, 2]})
    code = "import sys, foldrunner; foldrunner.load_run('run').write_report(); print(*sys.modules)"
    loaded = set(project.python("-c", code).out.split())
    assert "jinja2" in loaded and not loaded & {"matplotlib", "pandas", "scipy.stats", "sklearn", "torch"}


@pytest.mark.parametrize(
    "values", [[], [0], [1, 1 + 1e-15], [5e-324, 0], [-sys.float_info.max, 1e299], [math.nan, -3], [0.91, 0.93]]
)
def test_any_values_give_an_axis(values):
    ticks = Axis(values, 0, 100).ticks()
    assert 2 <= len({label for _, label in ticks}) == len(ticks) <= 7
    assert all(0 <= position <= 100 for position, _ in ticks)


def test_thinning_keeps_a_spike():
    kept = thinned([(step, 9 if step == 7777 else step % 2) for step in range(10_000)], 200)
    assert len(kept) <= 202 and (7777, 9) in kept and (kept[0][0], kept[-1][0]) == (0, 9999)
