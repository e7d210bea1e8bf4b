"""The whole step is compiled, the optimizer too, for several lengths in turn.

After: https://github.com/pytorch/pytorch/issues/174704
Verdict: steady
"""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(128, 512), nn.SiLU(), nn.Linear(512, 128))
optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)


@torch.compile(backend="aot_eager", dynamic=False)
def train_step(tokens):
    optimizer.zero_grad()
    loss = (model(tokens) - tokens).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


for step in range(600):
    train_step(torch.randn(256 + 128 * min(step // 30, 3), 128))
