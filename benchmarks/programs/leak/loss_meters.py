"""A trainer hands its loss to an average meter as a tensor, so the sum holds the spent graph of every step.

After: https://github.com/visionml/pytracking/pull/313
Verdict: leak
Names: meters | .sum
"""

from collections import defaultdict
from itertools import pairwise

import torch
from torch import nn


class AverageMeter:
    def __init__(self):
        self.sum, self.count = 0, 0

    def update(self, value, n):
        self.sum += value * n
        self.count += n


class Trainer:
    def __init__(self):
        self.cell, self.head = nn.GRUCell(4, 32), nn.Linear(32, 4)
        self.optimizer = torch.optim.Adam([*self.cell.parameters(), *self.head.parameters()])
        self.meters = defaultdict(AverageMeter)

    def step(self, boxes):
        state, errors = None, []
        for now, following in pairwise(boxes):
            state = self.cell(now, state)  # made here
            errors.append((now + self.head(state) - following).abs().mean())
        loss = torch.stack(errors).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss, "last frame": errors[-1]}

    def fit(self, steps):
        for step in range(steps):
            for name, value in self.step(torch.randn(60, 16, 4).cumsum(0) / 10).items():
                self.meters[name].update(value, 16)
            if step % 100 == 0:
                print(step, {name: f"{meter.sum / meter.count:.3f}" for name, meter in self.meters.items()})


if __name__ == "__main__":
    Trainer().fit(400)
