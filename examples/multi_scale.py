"""Multi-scale training, on two GPUs where there are two, swings widely and dies on its largest images.

Expect `spike`, naming the kind of memory that ran out, and on_oom to finish the trial.
"""

import random

from machine import count_cards, show, small_budget

from foldrunner import run_folds


def train(trial):
    import torch
    from torch import nn

    device = torch.device(trial.device)
    cards = torch.cuda.device_count() if device.type == "cuda" else 1
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.Upsample(scale_factor=8), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    model.to(device)
    if cards > 1:
        model = nn.DataParallel(model)
    for step in range(25):
        side = 128 if step == 20 else random.choice([4, 6, 8, 12])
        images = torch.rand(cards * trial.params["batch_size"], 3, side, side, device=device)
        with torch.autocast(device.type, enabled=trial.params["amp"]):
            loss = model(images).float().square().mean()
        loss.backward()
        with torch.no_grad():
            for weights in model.parameters():
                weights -= 0.01 * weights.grad
        model.zero_grad()
        trial.report(step, loss=loss)


def options():
    return {
        "params": {"batch_size": 12, "amp": False},
        "on_oom": [{"amp": True}, {"batch_size": 2}],
        "gpus": min(2, count_cards()),
        **small_budget(),
    }


if __name__ == "__main__":
    show(run_folds(train, **options()))
