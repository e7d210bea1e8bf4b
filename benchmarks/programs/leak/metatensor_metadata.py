"""One small MetaTensor is kept per step, and its metadata holds the whole volume.

After: https://github.com/TorchIO-project/torchio/issues/1222
Verdict: leak
Names: `hard_cases`
"""

import numpy as np
import torch
from monai.data import MetaTensor


def load_patch():
    volume = np.ones((64, 64, 64))  # made here
    return MetaTensor(torch.rand(8, 8), meta={"source": volume})


def train():
    model, hard_cases = torch.nn.Linear(8, 1), {}
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(200):
        patch = load_patch()
        model(patch.as_tensor()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        hard_cases[f"case-{step}"] = patch


train()
