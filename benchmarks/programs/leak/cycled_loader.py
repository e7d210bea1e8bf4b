"""An endless stream of batches is made with itertools.cycle.

After: https://github.com/pytorch/pytorch/issues/23900
Verdict: leak
Names: `stream`
Memory: 800MiB
"""

import itertools

import torch
from torch import nn


class Slices(torch.utils.data.Dataset):
    def __len__(self):
        return 50_000

    def __getitem__(self, index):
        return torch.rand(256, 256)


def main():
    model = nn.Linear(256, 4)
    adam = torch.optim.Adam(model.parameters())
    stream = itertools.cycle(torch.utils.data.DataLoader(Slices(), batch_size=8))
    for _ in range(2000):
        images = next(stream)  # made here
        adam.zero_grad()
        model(images).square().mean().backward()
        adam.step()


main()
