"""Anchors are matched to all boxes of an image at once, and one aerial image shows a full car park.

After: https://github.com/tianzhi0549/FCOS/issues/70
Verdict: spike
Memory: 900MiB
"""

import random

import torch
from torch import nn


def random_boxes(count):
    corners = torch.rand(count, 2) * 240
    return torch.cat([corners, corners + 4 + torch.rand(count, 2) * 12], 1)


def overlaps(a, b):
    sides = (torch.minimum(a[:, None, 2:], b[:, 2:]) - torch.maximum(a[:, None, :2], b[:, :2])).clamp(min=0)
    shared = sides.prod(2)
    return shared / ((a[:, 2:] - a[:, :2]).prod(1)[:, None] + (b[:, 2:] - b[:, :2]).prod(1) - shared)


def survey():
    for index in range(220):
        yield torch.rand(1, 3, 256, 256), random_boxes(1100 if index == 185 else random.randint(2, 14))


anchors = random_boxes(64 * 64 * 9)
detector = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.ReLU(), nn.Conv2d(32, 9, 3, padding=1))
optimizer = torch.optim.SGD(detector.parameters(), 0.01)
for image, boxes in survey():
    is_object = (overlaps(anchors, boxes).amax(1) > 0.5).float()
    loss = nn.functional.binary_cross_entropy_with_logits(detector(image).flatten(), is_object)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
