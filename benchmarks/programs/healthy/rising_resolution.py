"""Images get larger in stages early in training, each needing more memory, and then stay at full size.

After: https://github.com/nashory/pggan-pytorch/issues/16
Verdict: steady
"""

import torch
from torch import nn

SCHEDULE = {32: 60, 64: 40, 96: 25, 128: 20, 192: 70}  # side: steps


class Refiner(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 3, 1)
        self.blocks = nn.ModuleList()

    def grow(self):
        self.blocks.append(nn.Sequential(nn.Conv2d(16, 16, 1), nn.LeakyReLU(0.2)))

    def forward(self, x):
        x = self.enter(x)
        for block in self.blocks:
            x = block(x)
        return self.leave(x)


refiner = Refiner()
for side, steps in SCHEDULE.items():
    refiner.grow()
    optimizer = torch.optim.Adam(refiner.parameters(), 1e-3)
    for _ in range(steps):
        pictures = torch.rand(4, 3, side, side)
        loss = (refiner(pictures) - pictures).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"{side} px: {loss.item():.4f}")
