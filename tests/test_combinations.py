"""Options in seeded combinations, with faults and kills. Each works as the docs say, or is refused before training.

For other seeds: FOLDRUNNER_TEST_SEEDS=7,100-199 pytest tests/test_combinations.py
"""

import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
from support import cluster as clusters
from support.combinations.calling import call_in_python, to_call, to_resume, write_files
from support.combinations.checking import Checks, close, truth_of
from support.combinations.drawing import FIRST_BATCH, draw, refusals, sequel_of
from support.combinations.training import MIDWAY, read_journal, true_metrics
from support.inside import mark, marked, marks, wait_for

from foldrunner import FoldrunnerError, load_run

cluster = clusters.cluster
pytestmark = pytest.mark.filterwarnings("ignore::foldrunner.FoldrunnerWarning")  # those of the calls are checked

# Chosen to cover the options cheaply. Any change to `draw` gives them other combinations.
QUICK_SEEDS = [21, 35, 70, 81, 347]
SLOW_SEEDS = [12, 38, 85, 119, 592]
SLURM_SEEDS = [11, 51, 148]


def seeds(quick, slow):
    asked = []
    for part in filter(None, os.environ.get("FOLDRUNNER_TEST_SEEDS", "").split(",")):
        first, _, last = part.partition("-")
        asked += range(int(first), int(last or first) + 1)
    return asked or [*quick, *(pytest.param(seed, marks=pytest.mark.slow) for seed in slow)]


@pytest.fixture(autouse=True)
def local_trackers(project, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{project.path / 'mlflow.db'}")
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))


def assert_refused(one, message):
    words = [name.replace("_", ".") for name in refusals(one)]
    assert re.search("|".join(words), message), (one, message)
    assert not read_journal() and not Path("run/trials").exists()


class Story:
    """The calls on one folder."""

    def __init__(self, project):
        self.project = project
        self.attempts_when_done = {}

    def tell(self, one, kills):
        argv = to_call(one)
        for moment, count in kills:
            self.kill(one, argv, moment, count)
            argv = to_resume(one) if one.resumes else argv
        self.finish(one, argv)

    def look(self):
        """Waits until nothing runs. No trial that was done has had another attempt since."""
        rows = load_run("run").wait().trials().to_dict("records")
        for entry in read_journal():
            assert entry["attempt"] <= self.attempts_when_done.get(entry["trial"], entry["attempt"]), entry
        self.attempts_when_done |= {row["trial"]: row["attempts"] for row in rows if row["status"] == "done"}
        return rows

    def kill(self, one, argv, moment, count):
        number = len(marks("began-*")) + count
        if moment == "midway":
            mark(f"hold-{number}")
        process = self.project.start(*argv)
        later = f"began-{number + one.n_jobs}"  # that attempt may fail or be pruned before the moment
        wait_for(lambda: marked(f"{moment}-{number}") or marked(later) or process.poll() is not None, 120)
        process.kill()
        assert process.wait() in (-9, 0, 1) and Path("run/foldrunner.json").exists(), process.err
        if not one.slurm:  # there, jobs go on, and the next call attaches to them
            self.look()
            run = load_run("run")
            if run.ok:  # however it ended, it must then be whole
                Checks(one, run).all()
            assert run.write_report("killed.html").exists()
        Path(f"hold-{number}.mark").unlink(missing_ok=True)

    def finish(self, one, argv):
        process = self.project.start(*argv).finish(None)
        if one.slurm == "detach":
            process = self.take_each_stage(one, process)
        self.look()
        run = load_run("run")
        checks = Checks(one, run)
        checks.all()
        assert process.returncode == (0 if run.ok else 1), process.err
        check_checkpoints(one, checks.journal)
        check_warnings(one, checks, process.err)
        check_trackers(one, checks)

    def take_each_stage(self, one, process):
        assert process.returncode in (0, 1), process.err
        rows = self.look()
        if any(row["status"] == "pending" and row["fold"] in (one.only_folds or [row["fold"]]) for row in rows):
            assert not load_run("run").ok and (one.inner_cv or one.refits)
            self.project.start(*to_resume(one), "--rerun", "none").finish(None)
            self.look()
        return self.project.start(*to_resume(one), "--rerun", "none").finish(None)


def check_checkpoints(one, journal):
    """An attempt that was killed midway is continued from there, with the parameters that it had come to."""
    for position, held in enumerate(journal):
        later = [entry for entry in journal[position + 1 :] if entry["trial"] == held["trial"]]
        if later and marked(f"midway-{held['number']}") and not one.slurm:
            assert later[0]["first"] == (MIDWAY if one.checkpoints else 0), (held, later)
            assert later[0]["params"] == held["params"], (held, later)


def check_warnings(one, checks, output):
    """A run warns only of what has happened to it."""
    truths = [truth_of(one, entry["trial"]) for entry in checks.journal]
    due = []
    if not checks.run.ok:
        due.append("Means leave out trials")
    if any(truth.is_nan for truth in truths):
        due.append("Some metrics are NaN")
    if any(truth.batch < FIRST_BATCH for truth in truths):
        due += ["Some trials ran out of memory", "These configs are mixed"]
    if len({entry["trial"] for entry in checks.journal if "refit" in entry["trial"]}) > 1:
        due.append(r"\d refits were scored")
    for warning in re.findall(r"Warning: (.*)", output):
        assert any(re.match(start, warning) for start in due), output


def check_trackers(one, checks):
    runs = {(entry["trial"], entry["params"]["batch"]): entry["wandb"] for entry in checks.journal}
    if "wandb" in one.track:  # a run for each training
        assert None not in runs.values() and len(set(runs.values())) == len(runs)
    else:
        assert set(runs.values()) == {None}
    trained = [row for row in checks.done if row["stage"] != "refit"]
    if "tensorboard" in one.track:
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        for row in trained:
            points = EventAccumulator(f"run/tensorboard/{row['trial']}").Reload().Scalars("dice")
            assert [point.value for point in points] == pytest.approx(checks.curve_of(row), nan_ok=True)
    if "mlflow" in one.track:
        from mlflow import MlflowClient

        client = MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
        sent = client.search_runs([client.get_experiment_by_name("run").experiment_id])
        for row in trained:
            (child,) = [run for run in sent if run.info.run_name == row["trial"]]
            assert child.info.status == "FINISHED"
            assert child.data.metrics["final/dice"] == close(checks.metrics_of(row)["dice"])


def debug(project, one, scratch):
    write_files(project, replace(one, faults=[]))
    process = project.start(*to_call(one)).finish()
    (entry,), (folder,) = read_journal(), scratch.glob("foldrunner-debug-*")
    (row,) = load_run(folder).trials().to_dict("records")
    assert (row["trial"], row["stage"], row["fold"]) == (entry["trial"], "cv", (one.only_folds or [0])[0])
    assert row["metrics.dice"] == close(true_metrics(entry["params"], entry["val"] or [row["fold"]])["dice"])
    assert max((entry["train"] or [0]) + (entry["val"] or [0])) < 24 and entry["wandb"] is None
    assert not Path("run").exists() and "Warning" not in process.err


def play(project, one):
    print(one)
    write_files(project, one)
    if refusals(one):
        process = project.start(*to_call(one)).finish(None)
        assert process.returncode > 0
        assert_refused(one, process.err.rpartition("Error")[2])
        return
    if one.debug:
        debug(project, one, Path(os.environ["TMPDIR"]))
        return
    story = Story(project)
    story.tell(one, one.kills)
    if one.sequel == "mended":
        mark("mended")
    if one.sequel or one.only_folds:
        story.tell(sequel_of(one), [("ended", 1)] if one.kills_sequel else [])


@pytest.mark.parametrize("seed", seeds(QUICK_SEEDS, SLOW_SEEDS))
def test_a_combination_works_through_faults_and_kills(project, seed):
    play(project, draw(seed))


@pytest.mark.parametrize("seed", seeds([], SLURM_SEEDS))
def test_a_combination_works_on_slurm(project, cluster, seed):
    play(project, draw(seed, on_slurm=True))


@pytest.mark.slow
def test_what_cannot_work_is_refused_before_any_training(project, monkeypatch):
    monkeypatch.setenv("PATH", "")  # no sbatch, should a refusal be missing
    drawn = [draw(seed, on_slurm=seed % 2) for seed in range(200)]
    refused = [one for one in drawn if one.front != "hydra" and refusals(one) and "mlflow" not in one.track]
    assert len(refused) > 30
    for one in refused:
        write_files(project, one)
        with pytest.raises(FoldrunnerError) as caught:
            call_in_python(one)
        assert_refused(one, str(caught.value))
        assert not Path("run").exists()
