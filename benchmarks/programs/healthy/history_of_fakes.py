"""A GAN's pool of earlier fakes fills in the first third of the run, and then only swaps them.

After: https://github.com/junyanz/pytorch-CycleGAN-and-pix2pix/issues/512
Verdict: steady
"""

import random

import torch
from torch import nn


class Pool:
    def __init__(self, size):
        self.size, self.fakes = size, []

    def exchange(self, fake):
        if len(self.fakes) < self.size:
            self.fakes.append(fake)
            return fake
        slot = random.randrange(self.size)
        old, self.fakes[slot] = self.fakes[slot], fake
        return old


G = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.ConvTranspose2d(16, 3, 4, 4), nn.Tanh())
D = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.LeakyReLU(0.2), nn.Conv2d(16, 1, 4, 4))
opt_G, opt_D = torch.optim.Adam(G.parameters(), 2e-4), torch.optim.Adam(D.parameters(), 2e-4)
pool = Pool(120)

for _ in range(400):
    source, real = torch.rand(2, 2, 3, 256, 256) * 2 - 1
    fake = G(source)
    opt_G.zero_grad()
    (D(fake) - 1).square().mean().backward()
    opt_G.step()
    opt_D.zero_grad()
    ((D(real) - 1).square().mean() + D(pool.exchange(fake.detach())).square().mean()).backward()
    opt_D.step()
