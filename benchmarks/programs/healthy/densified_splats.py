"""Splats are cloned at intervals, with new optimizer state, until densification ends a third of the way in.

After: https://github.com/Anttwo/SuGaR/issues/100
Verdict: steady
"""

import torch
from torch import nn

ITERATIONS, DENSIFY_UNTIL, DENSIFY_EVERY = 105, 36, 3


class Scene:
    def __init__(self, count):
        self.adopt(torch.randn(count, 59))

    def adopt(self, values):
        self.splats = nn.Parameter(values)
        self.optimizer = torch.optim.Adam([self.splats], 1e-2, fused=True)

    def render(self, camera):
        visible = self.splats[torch.randint(len(self.splats), (8192,))]
        weights = (visible[:, :3] @ camera).softmax(0)
        return weights.T @ visible[:, 11:].sigmoid()

    @torch.no_grad()
    def densify(self, count):
        busiest = self.splats.grad[:, :3].norm(dim=1).topk(count).indices
        self.adopt(torch.cat([self.splats, self.splats[busiest] + 0.01 * torch.randn(count, 59)]))


scene = Scene(30_000)
cameras, photos = torch.randn(12, 3, 64), torch.rand(12, 64, 48)
for iteration in range(1, ITERATIONS + 1):
    scene.optimizer.zero_grad()
    (scene.render(cameras[iteration % 12]) - photos[iteration % 12]).abs().mean().backward()
    scene.optimizer.step()
    if iteration <= DENSIFY_UNTIL and iteration % DENSIFY_EVERY == 0:
        scene.densify(20_000)
        print(iteration, len(scene.splats), "splats")
