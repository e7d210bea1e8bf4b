"""The first batch needs more than there is.

After: https://github.com/hszhao/semseg/issues/60
Verdict: too_big
Memory: 900MiB
"""

import torch
from torch import nn

model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(40)))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(100):
    optimizer.zero_grad()
    model(torch.randn(150_000, 64)).mean().backward()
    optimizer.step()
