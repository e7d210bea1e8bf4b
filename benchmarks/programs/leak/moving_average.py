"""A module keeps a moving average of its features, and does not detach it.

After: https://github.com/alexhernandezgarcia/gflownet/pull/133
Verdict: leak
Names: `net[0].variance`
"""

import torch
from torch import nn


class Whitening(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(256, 1024)
        self.register_buffer("variance", torch.ones(1024))

    def forward(self, features):
        hidden = self.project(features)
        self.variance = 0.99 * self.variance + 0.01 * hidden.square().mean(0)  # made here
        return hidden / self.variance.detach().sqrt()


def run(steps):
    net = nn.Sequential(Whitening(), nn.Linear(1024, 1))
    optimizer = torch.optim.RMSprop(net.parameters(), 1e-4)
    while steps:
        net(torch.randn(400, 256)).abs().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        steps -= 1


if __name__ == "__main__":
    run(200)
