"""Bad batches are skipped, and their exceptions kept for a summary.

After: https://github.com/pytorch/pytorch/issues/10348
Verdict: leak
Names: `failures`
"""

import torch
from torch import nn


def checked_loss(model, step):
    volume = torch.rand(1024, 1024)  # made here
    if step % 2:
        raise ValueError("empty mask")
    return model(volume).square().mean()


def train():
    model, failures = nn.Linear(1024, 1), []
    sgd = torch.optim.SGD(model.parameters(), 1e-4)
    for step in range(240):
        try:
            loss = checked_loss(model, step)
        except ValueError as error:
            failures.append((step, error))
            continue
        sgd.zero_grad()
        loss.backward()
        sgd.step()
    print(len(failures), "batches skipped")


train()
