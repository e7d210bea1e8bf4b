"""Follows docs/nnunet.md with the real nnU-Net, on tiny volumes. `.ci/nnunet` installs it and runs this."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest

from foldrunner import load_run

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("nnUNetv2_train"), reason="see .ci/nnunet")]

PAGE = (Path(__file__).parents[1] / "docs" / "nnunet.md").read_text()
FOR_A_CPU = {
    "--cv 5": "--cv 2",
    "-c 3d_fullres": "-c 3d_fullres -np 1 -npfp 1",
    "nnUNetTrainer_250epochs": "BriefTrainer",
    " --c ": " --c -device cpu ",
}
TRAINER = """
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    class BriefTrainer(nnUNetTrainer):
        def initialize(self):
            self.num_epochs, self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = 3, 2, 1
            super().initialize()
"""


def write_dataset(folder):
    generator, grid = np.random.default_rng(0), np.indices((16,) * 3).T
    for name in ("imagesTr", "labelsTr"):
        (folder / name).mkdir(parents=True)
    for number in range(6):
        label = np.linalg.norm(grid - generator.uniform(6, 10, 3), axis=-1) <= 5
        image = (2 * label + generator.normal(1, 0.5, label.shape)).astype(np.float32)
        nibabel.save(nibabel.Nifti1Image(image, np.eye(4)), folder / f"imagesTr/neck_{number}_0000.nii.gz")
        nibabel.save(nibabel.Nifti1Image(label.astype(np.uint8), np.eye(4)), folder / f"labelsTr/neck_{number}.nii.gz")
    described = {"channel_names": {"0": "MR"}, "labels": {"background": 0, "node": 1}, "file_ending": ".nii.gz"}
    (folder / "dataset.json").write_text(json.dumps(described | {"numTraining": 6}))


def test_the_recipe_gives_nnunets_own_figures(project, monkeypatch):
    for name in ("raw", "preprocessed", "extTrainer"):
        monkeypatch.setenv(f"nnUNet_{name}", str(project.path / name))
    monkeypatch.setenv("nnUNet_n_proc_DA", "1")
    monkeypatch.setenv("nnUNet_def_n_proc", "1")
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), os.pathsep)
    write_dataset(Path("raw/Dataset007_Neck"))
    project.write("extTrainer/brief.py", TRAINER)
    per_case, results = re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
    project.write("per_case.py", per_case)
    commands = "".join(re.findall(r"^```sh\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))
    for written, brief in FOR_A_CPU.items():
        assert written in commands
        commands = commands.replace(written, brief)
    shell = project.start("bash", "-ec", commands)
    assert shell.wait(900) == 0 and "Warning:" not in shell.err.partition(" trials in ")[2], shell.err

    run, every_case = load_run("runs/neck"), []
    history = run.history().query("metric == 'pseudo_dice'")
    for trial in run.trials().to_dict("records"):
        summary = json.loads(next(Path(trial["dir"]).rglob("summary.json")).read_text())
        assert trial["metrics.dice"] == pytest.approx(summary["foreground_mean"]["Dice"])
        every_case += [case["metrics"]["1"]["Dice"] for case in summary["metric_per_case"]]
        logged = next(Path(trial["dir"]).rglob("training_log_*.txt")).read_text()
        curve = [float(text) for text in re.findall(r"Pseudo dice \D*(?:32\()?([\d.]+)", logged)]
        assert len(curve) == 3 and history[history["trial"] == trial["trial"]]["value"].tolist() == curve
    assert len(every_case) == 6 and run.pooled_score("dice_1")["value"][0] == pytest.approx(np.mean(every_case))
    assert "<figcaption>pseudo_dice" in (run.dir / "report.html").read_text()
    project.python(project.write("results.py", results))
