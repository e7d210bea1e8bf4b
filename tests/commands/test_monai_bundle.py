"""Runs the recipe of docs/commands.md on a bundle that is laid out like those of MONAI's model zoo."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from foldrunner import load_run
from foldrunner.demo.volumes import write_volumes

KEYS = ["image", "label"]


def made(target, **arguments):
    return {"_target_": target, **arguments}


def side(name, cases):
    return {
        "dataset": made("Dataset", data=cases, transform="@preprocessing"),
        "dataloader": made("DataLoader", dataset=f"@{name}#dataset", batch_size=2),
    }


TRAIN_JSON = {
    "imports": ["$import glob", "$import torch"],
    "bundle_root": ".",
    "ckpt_dir": "$@bundle_root + '/models'",
    "own_cases": "$[{'image': i, 'label': i} for i in glob.glob('/workspace/data/imagesTr/*.nii.gz')]",
    "device": "$torch.device('cpu')",
    "network": made("UNet", spatial_dims=3, in_channels=1, out_channels=1, channels=[2, 4], strides=[2]),
    "preprocessing": made("LoadImaged", keys=KEYS, ensure_channel_first=True),
    "train": side("train", "$@own_cases[:-9]")
    | {
        "trainer": made(
            "SupervisedTrainer",
            max_epochs=2,
            device="@device",
            train_data_loader="@train#dataloader",
            network="@network",
            loss_function=made("DiceLoss", sigmoid=True),
            optimizer=made("torch.optim.Adam", params="$@network.parameters()", lr=0.01),
            train_handlers=[made("ValidationHandler", validator="@validate#evaluator", interval=1)],
        )
    },
    "validate": side("validate", "$@own_cases[-9:]")
    | {
        "evaluator": made(
            "SupervisedEvaluator",
            device="@device",
            val_data_loader="@validate#dataloader",
            network="@network",
            postprocessing=made("AsDiscreted", keys="pred", threshold=0),
            key_val_metric={
                "val_mean_dice": made("MeanDice", output_transform=f"$monai.handlers.from_engine({['pred', 'label']})")
            },
            val_handlers=[
                made("StatsHandler", iteration_log=False),
                made(
                    "CheckpointSaver",
                    save_dir="@ckpt_dir",
                    save_dict={"model": "@network"},
                    save_key_metric=True,
                    key_metric_filename="model.pt",
                ),
            ],
        )
    },
    "run": ["$@train#trainer.run()"],
}
LOGGING_CONF = """
    [loggers]
    keys=root
    [handlers]
    keys=console
    [formatters]
    keys=
    [logger_root]
    level=INFO
    handlers=console
    [handler_console]
    class=StreamHandler
    args=(sys.stdout,)
"""


@pytest.mark.slow
def test_an_unedited_bundle_is_cross_validated(project, monkeypatch):
    pytest.importorskip("fire")
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    project.write("spleen/configs/train.json", json.dumps(TRAIN_JSON))
    project.write("spleen/configs/logging.conf", LOGGING_CONF)
    project.write("spleen/configs/metadata.json", "{}")
    project.write("dataset.json", json.dumps({"training": write_volumes(Path("scans"))[:8]}))
    page = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
    recipe = re.search(r"## A MONAI bundle.*?```text\n(.*?)```", page, re.DOTALL)[1]

    assert "Warning" not in project.start("bash", "-ec", recipe).finish().err
    run = load_run("runs/bundle")
    first, second = run.trials()["metrics.dice"]
    assert 0 < min(first, second) < max(first, second) <= 1 and len(run.history()) == 4
    assert all(Path(folder, "models", "model.pt").exists() for folder in run.trials()["dir"])
