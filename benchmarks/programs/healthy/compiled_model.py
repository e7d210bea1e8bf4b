"""torch.compile takes memory as it compiles, and again for a second shape.

After: https://github.com/pytorch/pytorch/issues/105279
Verdict: steady
"""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 1))
compiled, adam = torch.compile(model, backend="aot_eager"), torch.optim.AdamW(model.parameters())
for step in range(400):
    adam.zero_grad()
    compiled(torch.rand(256 if step < 150 else 384, 256)).square().mean().backward()
    adam.step()
