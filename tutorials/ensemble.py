"""Cross-validate a 3D UNet, then score the ensemble of its folds on two other hospitals, case by case.

    python tutorials/ensemble.py

The volumes are generated and small, so it takes about a minute on a CPU. A second call finds everything done.
"""

from pathlib import Path

import numpy as np
import torch
from monai.data import DataLoader, Dataset, create_test_image_3d
from monai.inferers import sliding_window_inference
from monai.losses import DiceLoss
from monai.metrics import compute_dice
from monai.networks.nets import UNet
from monai.transforms import RandFlipd

from foldrunner import Trial, run_folds
from foldrunner.integrations.monai import load_ensemble

SIDE = 16


def generate_cases(count: int, seed: int, noise: float = 0.8) -> list[dict[str, np.ndarray]]:
    """Spheres under heavy noise, so that no fold's network is perfect."""
    random = np.random.RandomState(seed)
    cases = []
    for _ in range(count):
        _, label = create_test_image_3d(
            SIDE, SIDE, SIDE, num_objs=3, rad_min=2, rad_max=5, num_seg_classes=1, channel_dim=0, random_state=random
        )
        image = label + random.normal(0, noise, label.shape)
        cases.append({"image": image.astype(np.float32), "label": label.astype(np.float32)})
    return cases


def build_network(params: dict) -> UNet:
    return UNet(3, in_channels=1, out_channels=1, channels=(8, 16), strides=(2,), num_res_units=1)


@torch.no_grad()
def dice_per_case(predict, cases: list[dict], device: str = "cpu") -> torch.Tensor:
    """`predict` gives probabilities. The sliding window is what volumes of a real size would need."""
    scores = []
    for batch in DataLoader(Dataset(cases), batch_size=4):
        mask = sliding_window_inference(batch["image"].to(device), (SIDE,) * 3, 4, predict) > 0.5
        scores.append(compute_dice(mask.cpu(), batch["label"]))
    return torch.cat(scores).flatten()


def train(trial: Trial) -> dict[str, float]:
    network = build_network(trial.params).to(trial.device)
    optimizer = torch.optim.Adam(network.parameters(), trial.params["lr"])
    loss_of = DiceLoss(sigmoid=True)
    loader = DataLoader(Dataset(trial.train, RandFlipd(["image", "label"], prob=0.5)), batch_size=4, shuffle=True)
    for epoch in range(trial.params["epochs"]):
        total = 0.0
        for batch in loader:
            optimizer.zero_grad()
            loss = loss_of(network(batch["image"].to(trial.device)), batch["label"].to(trial.device))
            loss.backward()
            optimizer.step()
            total += loss.item()
        trial.report(epoch, loss=total / len(loader))

    torch.save(network.state_dict(), trial.dir / "model.pt")  # where load_ensemble looks
    network.eval()
    dice = dice_per_case(lambda images: network(images).sigmoid(), trial.val, trial.device)
    trial.save_predictions([{"dice": score} for score in dice])
    return {"dice": dice.mean()}


def segment(trial: Trial) -> None:
    """Averages the folds' probabilities in each voxel, and only then takes the Dice."""
    ensemble = load_ensemble(trial, build_network).to(trial.device)
    trial.save_predictions([{"dice": score} for score in dice_per_case(ensemble, trial.val, trial.device)])


if __name__ == "__main__":
    cases = generate_cases(24, seed=0)
    run = run_folds(train, cases, cv=3, params={"lr": 0.02, "epochs": 8}, n_jobs=3, out=Path("runs") / "ensemble")

    hospitals = {"Oslo": generate_cases(12, seed=1), "Lyon": generate_cases(12, seed=2, noise=1.2)}
    run.test(segment, hospitals, per="config")

    print(run.predictions().query("test == 'Lyon'")[["index", "prediction.dice"]].to_string(index=False))
    print(run.pooled_score("dice")[["test", "value", "ci_low", "ci_high", "n"]].to_string(index=False))
    print(f"Report: {run.write_report()}")
