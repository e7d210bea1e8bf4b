"""Training is flat until one input is far larger than the rest.

After: https://github.com/facebookarchive/loop/issues/57
Verdict: spike
Memory: 800MiB
"""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1))
sgd = torch.optim.SGD(model.parameters(), 1e-3)
for step in range(100):
    rows = 200_000 if step == 80 else 500
    sgd.zero_grad()
    model(torch.rand(rows, 64)).square().mean().backward()
    sgd.step()
