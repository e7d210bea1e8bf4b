import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.project import FOLDRUNNER

from foldrunner import Command, RunFailed, Slurm, current_trial, run_folds
from foldrunner.errors import FoldrunnerError


@pytest.fixture(autouse=True)
def scratch_folders_go_with_the_test(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)


def typed_to(keys, *argv):
    return subprocess.run(argv, input=keys, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=120)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def draw(trial):
    current_trial().report(0, drawn=random.random() + np.random.random())
    trial.report(1, seen=sum(trial.val) * trial.params["scale"] + trial.shared, pid=os.getpid())


def test_debug_runs_the_first_trial_here_with_the_numbers_of_a_real_one():
    study = {"cv": 3, "params": {"scale": [2, 3]}, "prepare": "builtins:sum", "only_folds": [1], "out": "run"}
    unused = {"timeout": 0.001, "memory": "1MiB", "executor": Slurm(), "track": "tensorboard"}
    run = run_folds(draw, list(range(9)), **study, **unused, debug=True)
    (here,) = run.trials().to_dict("records")
    assert run.ok and here["metrics.pid"] == os.getpid()
    assert os.listdir() == [] and not (run.dir / "tensorboard").exists()

    real = run_folds(draw, list(range(9)), **study).trials().set_index("trial").loc[here["trial"]]
    assert (here["fold"], here["params.scale"]) == (1, 2)
    assert (real["metrics.drawn"], real["metrics.seen"]) == (here["metrics.drawn"], here["metrics.seen"])


def test_an_exception_reaches_the_caller_whose_process_is_as_before():
    before = (dict(os.environ), list(sys.meta_path), random.getstate(), np.random.get_state()[1].tolist())
    with pytest.raises(ZeroDivisionError):
        run_folds(lambda trial: 1 / trial.fold, cv=2, debug=True)
    assert (dict(os.environ), list(sys.meta_path), random.getstate(), np.random.get_state()[1].tolist()) == before
    with pytest.raises(FoldrunnerError, match="current_trial"):
        current_trial()


@pytest.mark.slow
@pytest.mark.parametrize("before", ["", "import monai", "import monai; monai.utils.set_determinism(3)"])
def test_monais_seed_is_the_callers_again_afterwards(project, before):
    """Or each `Compose` that the caller builds next would look seeded, and draw alike in all folds."""
    script = f"""
        from foldrunner import run_folds
        {before}

        def monais_seed():
            from monai.utils import get_seed
            return get_seed()

        if __name__ == "__main__":
            run = run_folds(lambda trial: float(monais_seed() == trial.seed), debug=True)
            print(run.summary()["mean"].item(), monais_seed())
    """
    seed = 3 if "set_determinism" in before else None
    assert project.python(project.write("study.py", script)).out.splitlines()[-1] == f"1.0 {seed}"


def test_a_breakpoint_works_and_sees_the_scripts_own_classes(project):
    body = """
        class Table:
            size = 6

        def train(trial):
            breakpoint()
            return 0.5
    """
    study = project.write_study(body, "[1, 2, 3, 4], cv=2, prepare=lambda data: Table(), debug=True")
    ended = typed_to("p isinstance(trial.shared, Table), trial.shared.size * 7\nc\n", sys.executable, study)
    assert "(True, 42)" in ended.stdout and ended.returncode == 0


def test_a_command_runs_in_the_foreground_and_its_patterns_are_read(capsys):
    command = Command([sys.executable, "-c", "print('Dice: 0.{fold}5')"], metrics={"dice": r"Dice: ([\d.]+)"})
    assert run_folds(command, cv=3, only_folds=2, debug=True).summary()["mean"].tolist() == [0.25]
    assert "Dice: 0.25" in capsys.readouterr().out
    with pytest.raises(RunFailed, match="status 3"):
        run_folds(Command([sys.executable, "-c", "exit(3 + {fold})"]), cv=2, debug=True)


@pytest.mark.slow
def test_the_command_opens_pdb_in_the_failed_trial_and_leaves_the_run_alone(project):
    body = """
        def train(trial):
            clue = f"fold {trial.fold} of {trial.shared} cases"
            (trial.dir / "note").write_text(str(time.time()))
            return 1 / (trial.fold - 1)
    """
    project.study(body, "list(range(6)), cv=3, prepare=lambda data: len(data)")
    before = contents("run")
    ended = typed_to("p clue\nq\n", *FOLDRUNNER, "debug", "run")
    assert "'fold 1 of 6 cases'" in ended.stdout and "ZeroDivisionError" in ended.stdout and ended.returncode == 1
    assert "It is done" in project.cli("debug", "run", "r0f2").err
    assert contents("run") == before


@pytest.mark.slow
def test_the_command_opens_pdb_in_a_failed_prepare(project):
    body = """
        def load(data):
            clue = sum(data)
            raise KeyError("cache")

        def train(trial):
            return 1
    """
    project.study(body, "[20, 22], cv=2, prepare=load", expected=1)
    assert "(Pdb) 42" in typed_to("p clue\n", *FOLDRUNNER, "debug", "run").stdout
    assert "(Pdb) 42" in typed_to("p clue\n", *FOLDRUNNER, "debug", "run", "r0f1").stdout


def test_the_command_opens_pdb_in_an_unmodified_script(project):
    project.write("train.py", "import sys\nclue = int(sys.argv[1]) + 41\nprint('score', 1 / (clue - 42))")
    words = ["--cv", 2, "--out", "run", "--metric", "score=score (\\S+)", "--", sys.executable, "train.py", "{fold}"]
    project.cli("run", *words, expected=1)
    ended = typed_to("p clue\nq\n", *FOLDRUNNER, "debug", "run")
    assert "(Pdb) 42" in ended.stdout and ended.returncode == 1


def test_a_hydra_job_is_repeated_away_from_its_own_output(project):
    app = """
        import hydra, time
        from hydra.core.hydra_config import HydraConfig

        @hydra.main(version_base=None)
        def main(config):
            open(HydraConfig.get().runtime.output_dir + "/note", "w").write(str(time.time()))
            return 1 / config.fold

        if __name__ == "__main__":
            main()
    """
    sweep = ["-m", "hydra/launcher=foldrunner", "+fold=0,1", "hydra.sweep.dir=run"]
    project.python(project.write("app.py", app), *sweep, expected=None)
    before = contents("run")
    assert "(Pdb) 42" in typed_to("p config.fold + 42\n", *FOLDRUNNER, "debug", "run").stdout
    assert contents("run") == before


def test_without_a_failed_trial_one_must_be_named(project):
    project.study("def train(trial): return 1", "cv=2")
    assert "No trial of" in project.cli("debug", "run", expected=2).err
