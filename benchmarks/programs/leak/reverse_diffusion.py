"""A diffusion sampler runs with gradients on, so its sample drags along every step taken so far.

After: https://github.com/TeaPearce/Conditional_Diffusion_MNIST/issues/12
Verdict: leak
Names: x_t | no_grad
"""

import torch
from torch import nn


class Sampler(nn.Module):
    def __init__(self, steps=500):
        super().__init__()
        self.eps = nn.Sequential(nn.Linear(65, 1536), nn.SiLU(), nn.Linear(1536, 1536), nn.SiLU(), nn.Linear(1536, 64))
        self.register_buffer("beta", torch.linspace(1e-4, 0.02, steps))
        self.register_buffer("kept", (1 - self.beta).cumprod(0))

    def forward(self, count):
        x_t = torch.randn(count, 64)
        for t in reversed(range(len(self.beta))):
            clock = torch.full((count, 1), t / len(self.beta))
            noise = self.eps(torch.cat([x_t, clock], 1))  # made here
            x_t = (x_t - self.beta[t] / (1 - self.kept[t]).sqrt() * noise) / (1 - self.beta[t]).sqrt()
            x_t = x_t + self.beta[t].sqrt() * torch.randn_like(x_t)
        return x_t


if __name__ == "__main__":
    print(Sampler(800).eval()(24).std().item())
