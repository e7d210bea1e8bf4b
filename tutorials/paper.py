"""From a CSV with patients and sites to a paper's tables, significance test and learning curves.

    python tutorials/paper.py

A small UNet meets a threshold as its baseline. The scans are generated, so it takes about a minute on a CPU.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from monai.losses import DiceLoss
from monai.metrics import compute_dice
from monai.networks.nets import UNet

from foldrunner import Trial, compare_runs, run_folds

SIDE = 32
NOISE = {"North": 0.3, "South": 0.5, "West": 0.9}  # each site has its own scanner


def write_study(folder: Path) -> Path:
    """Three scans of a round lesion for each of 45 patients, and their list. Your own CSV goes in its place."""
    folder.mkdir(parents=True, exist_ok=True)
    random, grid, rows = np.random.default_rng(0), np.indices((SIDE, SIDE)).T, []
    for patient, site in enumerate(list(NOISE) * 15):
        radius, contrast = random.uniform(3, 8), random.uniform(0.6, 1.4)
        for visit in range(3):
            label = np.linalg.norm(grid - random.uniform(8, SIDE - 8, 2), axis=-1) <= radius
            image = contrast * label + random.normal(0, NOISE[site], label.shape)
            path = folder / f"P{patient:02}_visit{visit}.npy"
            np.save(path, np.stack([image, label]).astype(np.float32))
            rows.append({"patient": f"P{patient:02}", "site": site, "scan": path.name})
    pd.DataFrame(rows).to_csv(folder / "cases.csv", index=False)
    return folder / "cases.csv"


def load(cases: list[dict]) -> tuple[torch.Tensor, torch.Tensor]:
    scans = torch.from_numpy(np.stack([np.load(case["scan"]) for case in cases]))
    return scans[:, :1], scans[:, 1:]


def evaluate(trial: Trial, masks: torch.Tensor, labels: torch.Tensor) -> dict[str, float]:
    """The scores per case are what the table by site is made from."""
    dice = compute_dice(masks, labels).flatten()
    recall = (masks * labels).sum((1, 2, 3)) / labels.sum((1, 2, 3))
    trial.save_predictions(pd.DataFrame({"dice": dice.numpy(), "recall": recall.numpy()}))
    return {"dice": dice.mean(), "recall": recall.mean()}


def threshold(trial: Trial) -> dict[str, float]:
    images, labels = load(trial.val)
    return evaluate(trial, torch.nn.functional.avg_pool2d(images, 3, stride=1, padding=1) > 0.5, labels)


def unet(trial: Trial) -> dict[str, float]:
    (images, labels), (val_images, val_labels) = load(trial.train), load(trial.val)
    network = UNet(2, in_channels=1, out_channels=1, channels=(8, 16), strides=(2,), num_res_units=1).to(trial.device)
    optimizer, loss_of = torch.optim.Adam(network.parameters(), trial.params["lr"]), DiceLoss(sigmoid=True)
    for epoch in range(15):
        for batch in torch.randperm(len(images)).split(12):
            optimizer.zero_grad()
            loss_of(network(images[batch].to(trial.device)), labels[batch].to(trial.device)).backward()
            optimizer.step()
        with torch.no_grad():
            masks = network(val_images.to(trial.device)).cpu() > 0
        trial.report(epoch, dice=compute_dice(masks, val_labels).mean())
    return evaluate(trial, masks, val_labels)


if __name__ == "__main__":
    cases = write_study(Path("runs/paper_scans"))
    same = {"cv": 5, "groups": "patient", "stratify": "site", "n_jobs": 2, "cpus": 1, "start_method": "forkserver"}
    baseline = run_folds(threshold, cases, **same, out="runs/paper_threshold")
    run = run_folds(unet, cases, **same, params={"lr": [0.003, 0.03]}, out="runs/paper_unet")

    run.export("latex", "runs/paper/main.tex", layout="wide")
    sites = run.pooled_score("dice", by="site")[["params.lr", "site", "value", "ci_low", "ci_high", "n"]]
    sites.to_latex("runs/paper/sites.tex", index=False, escape=True, float_format="%.3f")
    tests = compare_runs({"UNet": run, "threshold": baseline}, "dice").query("a_run != b_run")
    tests = tests[["a_run", "a_params", "b_run", "difference", "p_holm"]]
    tests.to_latex("runs/paper/tests.tex", index=False, escape=True, float_format="%.2g")
    curves = run.history().query("metric == 'dice'").pivot_table("value", index="step", columns="params.lr")
    curves.plot(xlabel="epoch", ylabel="Dice, mean of 5 folds").figure.savefig("runs/paper/curves.pdf")
    print(run.export("markdown", layout="wide"), sites.round(3), tests.round(4), sep="\n\n")
