"""A figure is plotted now and then, and closed; the collector frees it in its own time.

After: https://github.com/matplotlib/matplotlib/issues/8519
Verdict: steady
"""

import io

import matplotlib.pyplot as plt
import torch

plt.switch_backend("Agg")
model, losses = torch.nn.Linear(200, 200), []
optimizer = torch.optim.Adam(model.parameters())
for step in range(400):
    output = model(torch.rand(200, 200))
    optimizer.zero_grad()
    output.square().mean().backward()
    optimizer.step()
    losses.append(output.mean().item())
    if step % 10 == 0:
        figure, axes = plt.subplots()
        axes.imshow(output.detach())
        figure.savefig(io.BytesIO(), format="raw")
        plt.close(figure)
