"""A fitted image is shown on the same axes at each step, on top of all the earlier ones.

After: https://github.com/matplotlib/matplotlib/issues/3405
Verdict: leak
Names: preview_ax | preview_fig | AxesImage | imshow | ._children
"""

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F

plt.switch_backend("Agg")
preview_fig, preview_ax = plt.subplots()

sharp = torch.rand(1, 1, 640, 640)
kernel = torch.ones(1, 1, 5, 5) / 25
blurred = F.conv2d(sharp, kernel, padding=2)
guess = blurred.clone().requires_grad_()
opt = torch.optim.Adam([guess], lr=0.01)

for it in range(150):
    opt.zero_grad()
    err = F.mse_loss(F.conv2d(guess, kernel, padding=2), blurred)
    err.backward()
    opt.step()
    preview_ax.imshow(guess.detach()[0, 0].numpy(), cmap="gray")  # made here
    preview_ax.set_title(f"{it}: {err.item():.2e}")
