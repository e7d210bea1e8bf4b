"""Embeddings are concatenated onto one tensor that only grows.

After: https://github.com/KevinMusgrave/pytorch-metric-learning/issues/421
Verdict: leak
Names: `bank.keys`
"""

import torch
from torch import nn


class Bank(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys = torch.empty(0, 2048)

    def add(self, keys):
        self.keys = torch.cat([self.keys, keys.detach()])  # made here


encoder, bank = nn.Linear(16, 2048), Bank()
optimizer = torch.optim.SGD(encoder.parameters(), 1e-3)
for _ in range(70):
    embeddings = encoder(torch.randn(400, 16))
    optimizer.zero_grad()
    embeddings.square().mean().backward()
    optimizer.step()
    bank.add(embeddings)
