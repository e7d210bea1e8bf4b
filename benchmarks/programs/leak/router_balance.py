"""Expert routers post their balancing terms to a class-level list; the loss that drained it is turned off.

After: https://github.com/huggingface/diffusers/issues/11301
Verdict: leak
Names: balance_terms
"""

from typing import ClassVar

import torch
from torch import nn

BALANCE_WEIGHT = 0.0


class Mixture(nn.Module):
    balance_terms: ClassVar[list] = []

    def __init__(self, width, count):
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(count))

    def forward(self, tokens):
        weights = self.router(tokens).softmax(-1)
        if self.training:
            load = self.router(nn.functional.normalize(tokens, dim=-1)).softmax(-1).mean(0)  # made here
            self.balance_terms.append(load.square().sum())
        return tokens + sum(weights[:, [k]] * expert(tokens).tanh() for k, expert in enumerate(self.experts))


def train(steps):
    denoiser = nn.Sequential(Mixture(96, 4), Mixture(96, 4))
    optimizer = torch.optim.AdamW(denoiser.parameters(), 3e-4)
    for _ in range(steps):
        clean, noise = torch.randn(2, 768, 96)
        loss = nn.functional.mse_loss(denoiser(clean + noise), noise)
        if BALANCE_WEIGHT:
            loss = loss + BALANCE_WEIGHT * sum(Mixture.balance_terms)
            Mixture.balance_terms.clear()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


train(340)
