"""A loader worker's shuffle buffer grows while training is already under way, until it is full.

After: https://github.com/openvla/openvla/issues/4
Verdict: steady
"""

import random

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset


def demonstrations(count):
    for _ in range(count):
        yield torch.rand(3, 128, 128), torch.randn(7)


class Shuffled(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        source, held = demonstrations(10**9), []
        while True:
            held.append(next(source))
            if len(held) < self.size:
                held.append(next(source))
            yield held.pop(random.randrange(len(held)))


def main():
    policy = nn.Sequential(nn.Conv2d(3, 32, 5, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(512, 7))
    optimizer = torch.optim.AdamW(policy.parameters())
    for step, (image, action) in enumerate(DataLoader(Shuffled(1300), batch_size=8, num_workers=1)):
        nn.functional.l1_loss(policy(image), action).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 600:
            break


if __name__ == "__main__":
    main()
