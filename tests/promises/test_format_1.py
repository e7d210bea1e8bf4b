"""A run folder of format 1 opens, whole, and resumes. Release 0.1.0 wrote format-1/, which must never be edited.

In `run`, `study.py 1` ran on one machine and `study.py 1 2` then on SLURM. `sweep` is from
`app.py -m hydra/launcher=foldrunner fold=0,1 hydra.sweep.dir=sweep`.
"""

import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from foldrunner import FoldrunnerError, load_run

FIXTURE = Path(__file__).parent / "format-1"
pytestmark = pytest.mark.filterwarnings("ignore::foldrunner.FoldrunnerWarning")


@pytest.fixture(autouse=True)
def copy(project):
    shutil.copytree(FIXTURE, project.path, dirs_exist_ok=True)


def change_manifest(change):
    path = Path("run/foldrunner.json")
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))


def test_its_tables():
    run = load_run("run")
    trials = run.trials()
    assert trials["status"].tolist() == ["done", "done", "done", "error"]
    assert trials["attempts"].tolist() == [1, 2, 1, 1]
    assert trials["params.batch"].tolist() == [8, 2, 8, 8]
    assert trials["params.roi"].tolist() == [(4, 4)] * 4
    assert trials["metrics.dice"].tolist()[:3] == [0.5, 0.75, 1.0]
    assert math.isnan(trials["metrics.hd95"][1])
    assert trials["error"][3] == "ValueError: scan 2 has no label"
    assert trials["peak_ram_bytes"].min() > 0 and trials["diagnosis"].notna().all()
    dice = run.summary().query("metric == 'dice'")
    assert dice[["mean", "done", "planned", "mixed"]].to_numpy().tolist() == [[0.625, 2, 2, True], [1.0, 1, 2, False]]
    assert run.compare("dice")[["n", "difference"]].to_numpy().tolist() == [[1, -0.5]]
    assert not run.ok and run.wait() is run


def test_its_predictions_follow_the_folder():
    first = load_run("run").predictions().query("index == 0")["prediction"].iloc[0]
    assert np.array_equal(first["mask"], [[1, 0], [0, 1]]) and first["mask"].dtype == np.uint8
    assert Path(first["file"]).is_relative_to(Path.cwd()) and Path(first["file"]).read_text() == "weights"


def test_its_report_status_and_logs(project):
    page = load_run("run").write_report("new.html").read_text()
    for shown in ("scan 2 has no label", "Host memory", "attempt 1: on_oom", ": CPU", "looks like a patient id"):
        assert shown in page
    assert "<path" in page.partition("Learning curves")[2].partition("</section>")[0]
    assert "3 done, 1 error" in project.cli("status", "run", expected=1).out
    assert "Traceback" in project.cli("logs", "run").out


def test_reading_it_changes_nothing(project):
    def contents(root):
        return {path.relative_to(root): path.read_bytes() for path in (root / "run").rglob("*") if path.is_file()}

    project.cli("status", "run", expected=1)
    assert contents(project.path) == contents(FIXTURE)


def test_the_same_call_keeps_its_results(project):
    Path("mended").touch()
    project.python("study.py", 1, 2, 3)
    assert project.column("attempts") == [1, 2, 1, 2, 1, 2]
    assert load_run("run").ok
    assert [path.name for path in Path("run/trials/prepare-r0f0").glob("attempt-*")] == ["attempt-1"]


@pytest.mark.parametrize("command", [["resume", "run", "--local"], ["debug", "run"]], ids=["resume", "debug"])
def test_its_stored_task_is_not_run_and_the_same_call_is_asked_for(project, command):
    before = Path("run/foldrunner.json").read_bytes()
    assert "Make the same call again" in project.cli(*command, expected=2).err
    assert Path("run/foldrunner.json").read_bytes() == before
    assert project.column("attempts") == [1, 2, 1, 1]


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Hydra 1.3 itself fails there")
def test_its_sweep_opens_and_is_not_run_again(project):
    assert load_run("sweep").summary()[["metric", "mean", "done"]].to_numpy().tolist() == [["dice", 0.625, 2]]
    project.python("app.py", "-m", "hydra/launcher=foldrunner", "fold=2,1,0", "hydra.sweep.dir=sweep")
    assert project.column("attempts", "sweep") == [1, 1, 1]
    assert Path("sweep/2/.hydra/overrides.yaml").read_text() == "- fold=2\n"


def test_a_newer_format_is_refused_and_left_alone(project):
    change_manifest(lambda manifest: manifest.update(format=4, version="9.0", configs="laid out anew"))
    before = Path("run/foldrunner.json").read_bytes()
    message = "has format 4, written by foldrunner 9.0. This version reads formats up to 3: upgrade it."
    with pytest.raises(FoldrunnerError, match=message):
        load_run("run")
    assert message in project.cli("resume", "run", expected=2).err
    assert message in project.python("study.py", 1, expected=1).err
    assert Path("run/foldrunner.json").read_bytes() == before
