"""A copy of the weights is kept after every epoch, to choose the best later.

After: https://github.com/anhaidgroup/deepmatcher/issues/42
Verdict: leak
Names: `history.weights`
"""

import copy
import dataclasses

import torch
from torch import nn


@dataclasses.dataclass
class History:
    losses: list = dataclasses.field(default_factory=list)
    weights: list = dataclasses.field(default_factory=list)


def fit(model, epochs):
    history, optimizer = History(), torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(epochs):
        for _ in range(15):
            loss = model(torch.randn(2, 2048)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        history.losses.append(loss.item())
        history.weights.append(copy.deepcopy(model.state_dict()))  # made here
    return history


fit(nn.Linear(2048, 2048), 24)
