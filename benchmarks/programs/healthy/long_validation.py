"""After each epoch a long validation collects predictions, scores them and drops them.

After: https://github.com/Lightning-AI/pytorch-lightning/issues/5735
Verdict: steady
"""

import torch
from torch import nn

model = nn.Conv2d(1, 4, 3, padding=1)
adam = torch.optim.Adam(model.parameters())


@torch.no_grad()
def validate():
    predictions = [model(torch.rand(1, 1, 384, 384)).softmax(1) for _ in range(60)]
    return sum(prediction.max().item() for prediction in predictions)


for _epoch in range(3):
    for _ in range(20):
        adam.zero_grad()
        model(torch.rand(2, 1, 128, 128)).square().mean().backward()
        adam.step()
    print(validate())
