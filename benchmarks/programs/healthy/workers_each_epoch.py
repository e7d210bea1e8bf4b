"""Loader workers start and end with each epoch.

After: https://github.com/pytorch/pytorch/issues/19355
Verdict: steady
"""

import torch
from torch import nn

images, model = torch.rand(320, 256, 256), nn.Linear(256, 16)
adam = torch.optim.Adam(model.parameters())
for _epoch in range(8):
    for batch in torch.utils.data.DataLoader(images, batch_size=8, num_workers=2, shuffle=True):
        adam.zero_grad()
        model(batch).square().mean().backward()
        adam.step()
