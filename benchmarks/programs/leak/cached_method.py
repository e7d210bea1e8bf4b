"""lru_cache on a method keeps the model of every fold alive.

After: https://github.com/huggingface/transformers/pull/45780
Verdict: leak
Names: `Detector.anchors`
"""

from functools import lru_cache

import torch
from torch import nn


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(2048, 1024)  # made here

    @lru_cache(maxsize=None)  # noqa: B019, UP033
    def anchors(self, count):
        return torch.linspace(0, 1, count)

    def forward(self, features):
        return self.body(features) + self.anchors(1024)


def one_fold():
    detector = Detector()
    optimizer = torch.optim.SGD(detector.parameters(), 1e-3)
    for _ in range(6):
        detector(torch.randn(4, 2048)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


for _ in range(40):
    one_fold()
