"""Each example, on host memory and on a card, real or simulated."""

import re
import sys
from pathlib import Path

import pytest

from foldrunner import load_run
from foldrunner.core.store.folder import RunFolder

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = [pytest.mark.documented, pytest.mark.filterwarnings("ignore::foldrunner.FoldrunnerWarning")]


class Example:
    def __init__(self, project, request):
        self.kind = "host" if request.param == "host" else "GPU"
        self.oom = "ram_oom" if request.param == "host" else "gpu_oom"
        self._project = project

    def run(self, name):
        self.err = self._project.start(sys.executable, EXAMPLES / f"{name}.py").finish().err
        (self.path,) = Path("runs").iterdir()
        return load_run(self.path).trials()

    def attempts(self, row):
        return RunFolder(self.path).trial(row["trial"]).attempts()


@pytest.fixture(params=["host", pytest.param("card", marks=pytest.mark.gpu)])
def example(request, project, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    if request.param == "card":
        request.getfixturevalue("card")
    return Example(project, request)


def test_rebuilt_trainer(example):
    (diagnosis,) = example.run("rebuilt_trainer")["diagnosis"]
    assert diagnosis.startswith(f"leak: {example.kind} memory")
    assert "A garbage collection frees it" in diagnosis
    assert "SupervisedTrainer" in diagnosis


def test_attached_loss(example):
    for diagnosis, variable in zip(example.run("attached_loss")["diagnosis"], ["total_error", "errors"], strict=True):
        assert diagnosis.startswith(f"leak: {example.kind} memory")
        assert float(re.search(r"([\d.]+) MiB per step", diagnosis)[1]) == pytest.approx(2, rel=0.15)
        assert re.search(rf"`{variable}` in train\(\) in \S*attached_loss\.py: .* still attached", diagnosis)


def test_slow_climb(example):
    rows = example.run("slow_climb").to_dict("records")
    assert {row["status"] for row in rows} == {"done"}
    assert rows[0]["attempts"] >= 2
    assert rows[0]["diagnosis"].startswith(f"leak: {example.kind} memory")
    assert f"in a fresh process: its {example.kind} memory had reached" in example.err
    steps = {report.step for attempt in example.attempts(rows[0]) for report in attempt.reports()}
    assert steps == set(range(3000))
    if example.kind == "GPU":
        assert rows[1]["diagnosis"].startswith("cache:")
        assert "expandable_segments:True" in rows[1]["diagnosis"]


def test_leak_or_too_big(example):
    rows = example.run("leak_or_too_big").to_dict("records")
    assert {row["status"] for row in rows} == {example.oom}
    assert [row["diagnosis"].partition(":")[0] for row in rows] == ["leak", "leak", "too_big"]
    assert "`evaluator.predictions` in train()" in rows[0]["diagnosis"]
    assert rows[2]["diagnosis"] in example.err
    warning = re.search(r"batch_size=2\): leak: .* at about step ([\d,]+)", example.err)
    reached = example.attempts(rows[1])[0].last_report().step
    assert int(warning[1].replace(",", "")) == pytest.approx(reached, rel=0.15)


def test_multi_scale(example):
    (row,) = example.run("multi_scale").to_dict("records")
    assert (row["status"], row["params.amp"]) == ("done", True)
    first = example.attempts(row)[0].result()
    assert first.status == example.oom
    assert re.match(rf"spike: {example.kind} memory .*flat baseline", first.diagnosis)
    assert ("It was not host memory" in first.diagnosis) == (example.kind == "GPU")
    assert row["diagnosis"].startswith("spike:")


# An example's loop, with nothing to report to and no checkpoint.
_PLAIN = """
    import sys, types
    sys.path.insert(0, {folder!r})
    from {name} import train

    def nothing(*arguments, **named):
        pass

    calls = dict.fromkeys(["report", "save_checkpoint", "load_checkpoint"], nothing)
    train(types.SimpleNamespace(params={params!r}, device="cpu", **calls))
    """


@pytest.mark.parametrize(
    ("name", "params", "expected"),
    [
        ("rebuilt_trainer", {}, "leak: .*garbage collection frees it"),
        ("attached_loss", {"kept_in": "total"}, r"leak: .*`total_error`.*still attached.*attached_loss\.py:28"),
        ("attached_loss", {"kept_in": "list"}, "leak: .*`errors`.*still attached"),
        ("slow_climb", {"keep_masks": True}, "leak: .*`kept`"),
        ("leak_or_too_big", {"batch_size": 8}, r"leak: .*`evaluator\.predictions`"),
        ("leak_or_too_big", {"batch_size": 8192}, "too_big: "),
        ("multi_scale", {"batch_size": 12, "amp": False}, "spike: "),
    ],
)
def test_as_a_plain_script(project, monkeypatch, name, params, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    script = project.write("plain.py", _PLAIN.format(folder=str(EXAMPLES), name=name, params=params))
    limit = [] if name == "rebuilt_trainer" else ["--memory", "800MiB"]
    done = project.cli("diagnose", *limit, "--", sys.executable, script, expected=None)
    assert re.match(expected, done.err.splitlines()[-1])
