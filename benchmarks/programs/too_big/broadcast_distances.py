"""Anomaly scores come from all differences between patches and a bank at once; the first image does not fit.

After: https://github.com/hcw-00/PatchCore_anomaly_detection/issues/19
Verdict: too_big
Memory: 900MiB
"""

import torch
from torch import nn

backbone = nn.Sequential(nn.Conv2d(3, 64, 4, 4), nn.ReLU(), nn.Conv2d(64, 128, 2, 2)).requires_grad_(False)


def patches(images):
    return backbone(images).permute(0, 2, 3, 1).flatten(0, 2)


bank = patches(torch.rand(2, 3, 224, 224))
for part in range(2):
    query = patches(torch.rand(1, 3, 224, 224))
    distances = (query[:, None] - bank[None]).pow(2).sum(2)
    print(part, distances.amin(1).max().sqrt().item())
