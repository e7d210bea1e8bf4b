"""The trial that every contender runs: a small MONAI UNet on random volumes."""

import time

import torch
from monai.losses import DiceLoss
from monai.networks.nets import UNet

STEPS = 28


def fit(fold: int) -> float:
    torch.manual_seed(fold)
    network = UNet(3, 1, 1, channels=(8, 16, 32), strides=(2, 2))
    optimizer, dice = torch.optim.Adam(network.parameters()), DiceLoss(sigmoid=True)
    images = torch.rand(4, 1, 32, 32, 32)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = dice(network(images), images > 0.5)
        loss.backward()
        optimizer.step()
    return loss.item()


def train(trial) -> float:
    return fit(trial.fold)


def wait_on_device(trial) -> dict[str, float]:
    first_line = time.time()
    time.sleep(trial.params["seconds"])
    return {"first_line": first_line, "returned": time.time()}
