"""Outputs pile up through each epoch, and are cleared at its end.

After: https://github.com/ZettaAI/zetta_utils/issues/543
Verdict: steady
"""

import torch
from torch import nn

model, outputs = nn.Linear(16, 2048), []
sgd = torch.optim.SGD(model.parameters(), 1e-3)
for _epoch in range(4):
    outputs.clear()
    for _ in range(100):
        scores = model(torch.rand(256, 16))
        sgd.zero_grad()
        scores.square().mean().backward()
        sgd.step()
        outputs.append(scores.detach())
    print(len(outputs))
