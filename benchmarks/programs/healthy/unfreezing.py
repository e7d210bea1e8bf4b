"""Layers are unfrozen in stages during the warm-up, and each brings optimizer state.

After: https://github.com/google-research/torchsde/issues/89
Verdict: steady
"""

import torch
from torch import nn

layers = [nn.Linear(1024, 1024).requires_grad_(False) for _ in range(8)]
model = nn.Sequential(*layers)
optimizer = torch.optim.Adam(model.parameters(), 1e-5)
for step in range(100):
    if step % 5 == 0 and layers:
        layers.pop().requires_grad_(True)
    optimizer.zero_grad()
    model(torch.randn(2, 1024)).square().mean().backward()
    optimizer.step()
