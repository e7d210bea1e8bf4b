"""L-BFGS optimizes an image, and stores two image-sized vectors per iteration until its history is full.

After: https://github.com/ProGamerGov/neural-style-pt/issues/7
Verdict: steady
"""

import torch
from torch import nn

torch.manual_seed(0)
features = nn.Sequential(nn.Conv2d(3, 24, 4, 4), nn.Tanh(), nn.Conv2d(24, 24, 3), nn.Tanh()).requires_grad_(False)
content, style = torch.rand(1, 3, 448, 448), torch.randn(1, 3, 448, 448)


def gram(maps):
    flat = maps.flatten(2)[0]
    return flat @ flat.T / flat.shape[1]


wanted_content, wanted_style = features(content), gram(features(style))
canvas = torch.rand_like(content).requires_grad_()
optimizer = torch.optim.LBFGS([canvas], max_iter=1, history_size=40, tolerance_grad=0, tolerance_change=0)


def closure():
    optimizer.zero_grad()
    maps = features(canvas)
    loss = (maps - wanted_content).square().sum() + 1e5 * (gram(maps) - wanted_style).square().sum()
    loss.backward()
    return loss


for iteration in range(140):
    value = optimizer.step(closure)
    if iteration % 20 == 0:
        print(iteration, value.item())
