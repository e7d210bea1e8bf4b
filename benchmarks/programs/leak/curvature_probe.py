"""Gradients are summed over a dataset for a Hessian product, and each sum keeps the graphs of all before it.

After: https://github.com/pytorch/pytorch/issues/4661
Verdict: leak
Names: .grad | create_graph
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
probe = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 10))
teacher = nn.Sequential(nn.Linear(256, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 10))

for i in range(260):
    x = torch.randn(128, 256)
    with torch.no_grad():
        y = teacher(x).argmax(1)
    F.cross_entropy(probe(x), y).backward(create_graph=True)
    if i % 50 == 0:
        print(i, probe[0].weight.grad.norm().item() / (i + 1))
