"""Programs that know nothing of foldrunner give under it, on a real MRI, the very scores that they give alone."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
FOLDS = (0, 1)


@pytest.fixture(autouse=True)
def programs_and_slices(project, monkeypatch):
    shutil.copytree(HERE / "unmodified", project.path, dirs_exist_ok=True)
    slices = runpy.run_path(str(HERE.parent / "tutorials" / "brain_mri.py"))["load_slices"]()
    np.savez("slices.npz", **{key: [case[key] for case in slices] for key in slices[0]})
    for name, value in {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}.items():
        monkeypatch.setenv(name, value)


def alone(project, pattern, line):
    scores = [float(re.findall(pattern, project.python(*line.format(fold).split()).out)[-1]) for fold in FOLDS]
    assert scores[0] != scores[1]
    return scores


def as_command(project, pattern, line, out):
    options = ["--cv", len(FOLDS), "--metric", f"score={pattern}", "--timeout", 200, "--out", out]
    assert "Warning" not in project.cli("run", *options, "--", sys.executable, *line.split()).err
    return project.column("metrics.score", out)


def test_a_plain_monai_script(project):
    pattern = r"best_metric: ([0-9.]+)"
    expected = alone(project, pattern, "monai_script.py --fold {} --output alone")
    assert as_command(project, pattern, "monai_script.py --fold {fold} --output {dir}", "run") == expected
    assert min(expected) > 0.6


def test_a_lightning_app_under_hydra_with_two_ranks(project):
    expected = alone(project, r"accuracy: ([0-9.]+)", "lightning_app.py data.fold={}")
    launcher = ["hydra/launcher=foldrunner", "hydra.launcher.fold_key=data.fold", "hydra.launcher.n_jobs=2"]
    project.python("lightning_app.py", "-m", *launcher, "data.fold=0,1", "hydra.sweep.dir=run")
    assert project.column("metrics.score") == expected
    assert min(expected) > 0.8


def test_a_transformers_trainer_as_a_command_and_as_a_task(project):
    pattern = r"'eval_loss': ([0-9.]+)"
    expected = alone(project, pattern, "transformers_script.py {} alone")
    assert as_command(project, pattern, "transformers_script.py {fold} {dir}", "command") == expected
    body = "import transformers_script\ntrain = lambda trial: transformers_script.run(trial.fold, trial.dir)"
    assert "Warning" not in project.study(body, "cv=2, timeout=200").err
    assert project.column("metrics.eval_loss") == expected
    assert min(project.column("metrics.eval_accuracy")) > 0.6
