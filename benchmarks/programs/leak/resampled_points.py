"""A point cloud's parameter is replaced when it is resampled, and Adam keeps the moments of every old one.

After: https://github.com/DrChainsaw/NaiveNASflux.jl/issues/18
Verdict: leak
Names: adam.state
"""

import torch
from torch import nn


class Scene:
    def __init__(self, count):
        self.points = nn.Parameter(torch.randn(count, 14))
        self.adam = torch.optim.Adam([self.points], lr=1e-2)

    def improve(self):
        radius = self.points[:, :3].norm(dim=1)
        loss = (radius - 1).square().mean() + self.points[:, 3:].sigmoid().mean()
        self.adam.zero_grad()
        loss.backward()
        self.adam.step()  # made here
        return loss.item()

    def resample(self):
        chosen = torch.randint(len(self.points), (len(self.points),))
        self.points = nn.Parameter(self.points.detach()[chosen])  # made here
        self.adam.param_groups[0]["params"] = [self.points]


scene = Scene(20_000)
for iteration in range(1, 2001):
    value = scene.improve()
    if iteration % 20 == 0:
        scene.resample()
    if iteration % 500 == 0:
        print(iteration, value)
