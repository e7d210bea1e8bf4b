"""The cycle collector is switched off for even step times, and a recursive helper leaves a cycle at each step.

After: https://github.com/facebookresearch/dinov3/issues/150
Verdict: leak
Names: garbage
"""

import copy
import gc

import torch
from torch import nn


def leaves_of(tree):
    found = []

    def walk(node):
        if isinstance(node, torch.Tensor):
            found.append(node)
        else:
            for child in node.values() if isinstance(node, dict) else node:
                walk(child)

    walk(tree)
    return found


def crops(size):
    return [torch.rand(8, 3, size, size) for _ in range(2)]  # made here


def train():
    student = nn.Sequential(nn.Conv2d(3, 96, 4, 4), nn.GELU(), nn.Conv2d(96, 64, 2, 2), nn.AdaptiveAvgPool2d(1))
    teacher = copy.deepcopy(student).requires_grad_(False)
    optimizer = torch.optim.AdamW(student.parameters(), 1e-3)
    gc.disable()
    for _ in range(380):
        views = leaves_of({"global": crops(64), "local": crops(32)})
        target = teacher(views[0]).flatten(1).softmax(1)
        loss = sum(nn.functional.cross_entropy(student(view).flatten(1), target) for view in views[1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.01)


train()
