"""Validation runs without no_grad, and its outputs are collected.

After: https://github.com/skorch-dev/skorch/issues/218
Verdict: leak
Names: `losses` & no_grad
Memory: 1GiB
"""

import torch
from torch import nn

model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 1, 3))
sgd = torch.optim.SGD(model.parameters(), 1e-3)


def validate():
    model.eval()
    losses = []
    for _ in range(1000):
        losses.append(model(torch.rand(2, 1, 160, 160)).square().mean())  # made here
    return torch.stack(losses).mean().item()


for _ in range(40):
    sgd.zero_grad()
    model(torch.rand(2, 1, 160, 160)).square().mean().backward()
    sgd.step()
print(validate())
