"""A dataset caches each item in the first of six epochs.

After: https://github.com/wentaoyuan/pcn/issues/18
Verdict: steady
"""

import torch
from torch import nn


class Cached(torch.utils.data.Dataset):
    def __init__(self):
        self.cache = {}

    def __len__(self):
        return 300

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = torch.rand(512, 512)
        return self.cache[index]


model, loader = nn.Linear(512, 4), torch.utils.data.DataLoader(Cached(), batch_size=4, shuffle=True)
adam = torch.optim.Adam(model.parameters())
for _epoch in range(6):
    for images in loader:
        adam.zero_grad()
        model(images).square().mean().backward()
        adam.step()
