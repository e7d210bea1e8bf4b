"""A model whose hook refers to itself is rebuilt in a loop.

After: https://github.com/pytorch/pytorch/issues/46386
Verdict: leak
Names: garbage collection
"""

import torch
from torch import nn


class Probe(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2048, 1024)
        self.layer.register_forward_hook(self.note)

    def note(self, layer, inputs, output):
        self.largest = output.max().item()


for _ in range(100):
    probe = Probe()
    sgd = torch.optim.SGD(probe.parameters(), 1e-3)
    probe.layer(torch.rand(4, 2048)).sum().backward()
    sgd.step()
