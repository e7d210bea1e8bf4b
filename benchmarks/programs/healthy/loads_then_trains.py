"""All data is loaded by a plain loop, and then a short training follows.

After: https://github.com/pytorch/pytorch/issues/63301
Verdict: steady
"""

import time

import torch
from torch import nn

volumes = []
for _ in range(150):
    time.sleep(0.02)  # stands for the disk
    volumes.append(torch.rand(512, 1024))
model = nn.Linear(1024, 1)
adam = torch.optim.Adam(model.parameters())
for volume in volumes:
    adam.zero_grad()
    model(volume).square().mean().backward()
    adam.step()
