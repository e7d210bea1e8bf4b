"""A logging function keeps what it is given in its closure.

After: https://github.com/fffasttime/MRFI/pull/5
Verdict: leak
Names: `seen`
"""

import torch
from torch import nn


def make_recorder():
    seen = []

    def record(scores):
        seen.append(scores)
        return len(seen)

    return record


def fit():
    record, model = make_recorder(), nn.Linear(32, 1024)
    sgd = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(250):
        scores = model(torch.rand(400, 32))
        sgd.zero_grad()
        scores.square().mean().backward()
        sgd.step()
        record(scores.detach().softmax(1))  # made here


fit()
