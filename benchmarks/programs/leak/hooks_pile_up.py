"""A hook is registered at every step and never removed; each holds that step's mask.

After: https://github.com/huggingface/peft/pull/2761
Verdict: leak
Names: `adapter.inner._forward_hooks`
"""

import functools

import torch
from torch import nn


def scale(layer, inputs, output, mask):
    return output * mask[0, 0]


class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(16, 16)

    def forward(self, tokens):
        mask = torch.ones(700, 700)  # made here
        self.inner.register_forward_hook(functools.partial(scale, mask=mask))
        return self.inner(tokens)


adapter = Adapter()
optimizer = torch.optim.AdamW(adapter.parameters())
for _ in range(220):
    adapter(torch.randn(8, 16)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
