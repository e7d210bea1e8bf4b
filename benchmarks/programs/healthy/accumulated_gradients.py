"""Losses of several batches are summed with their graphs, for one backward pass.

After: https://github.com/google/brax/pull/152
Verdict: steady
"""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(1024, 64), nn.Tanh(), nn.Linear(64, 1))
adam = torch.optim.Adam(model.parameters())
for _ in range(14):
    loss = 0
    for _ in range(60):
        loss = loss + model(torch.rand(768, 1024)).square().mean()
    adam.zero_grad()
    loss.backward()
    adam.step()
