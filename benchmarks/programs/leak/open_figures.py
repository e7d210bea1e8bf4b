"""A preview is plotted at each step, and no figure is closed.

After: https://github.com/AIS-Bonn/OCVP-object-centric-video-prediction/pull/3
Verdict: leak
Names: plt.close
"""

import io

import matplotlib.pyplot as plt
import torch
from torch import nn

plt.switch_backend("Agg")
model = nn.Conv2d(1, 1, 1)
sgd = torch.optim.SGD(model.parameters(), 1e-2)
for _ in range(70):
    output = model(torch.rand(1, 1, 400, 400))
    sgd.zero_grad()
    output.square().mean().backward()
    sgd.step()
    plt.figure()
    plt.imshow(output.detach()[0, 0].numpy())
    plt.savefig(io.BytesIO(), format="raw")
