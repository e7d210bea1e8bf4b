"""A metric that is never backpropagated is summed as a tensor.

After: https://github.com/BatsResearch/labelmodels/issues/4
Verdict: leak
Names: `total_error`
"""

import torch
from torch import nn

model = nn.Linear(1024, 1)
sgd = torch.optim.SGD(model.parameters(), 1e-4)
total_error = 0
for _ in range(200):
    features = torch.rand(512, 1024)
    sgd.zero_grad()
    model(features).square().mean().backward()
    sgd.step()
    total_error += model(features).abs().mean()  # made here
print(float(total_error.detach()))
