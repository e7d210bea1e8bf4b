"""A stream of batches is split with itertools.tee, and one branch is read only once.

After: https://github.com/kipoi/kipoi/pull/277
Verdict: leak
Names: for_shapes | for_training | itertools.tee | _tee
"""

import itertools

import torch
from torch import nn


def sequences(batches):
    for _ in range(batches):
        bases = torch.randint(4, (32, 2000))
        onehot = nn.functional.one_hot(bases, 4).transpose(1, 2).float()  # made here
        yield {"inputs": onehot, "targets": (bases == 2).float().mean(1, keepdim=True)}


for_shapes, for_training = itertools.tee(sequences(260))
channels = next(for_shapes)["inputs"].shape[1]
model = nn.Sequential(
    nn.Conv1d(channels, 24, 15, 2), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(24, 1)
)
sgd = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

for batch in for_training:
    sgd.zero_grad()
    nn.functional.mse_loss(model(batch["inputs"]), batch["targets"]).backward()
    sgd.step()
