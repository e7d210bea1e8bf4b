"""Atoms are moved along the forces of a learned potential, and the forces come with their graph.

After: https://github.com/TorchSim/torch-sim/pull/559
Verdict: leak
Names: positions | velocities | cluster
"""

from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Cluster:
    positions: torch.Tensor
    velocities: torch.Tensor


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.pair = nn.Sequential(nn.Linear(1, 24), nn.SiLU(), nn.Linear(24, 1))

    def forward(self, positions):
        i, j = torch.triu_indices(len(positions), len(positions), 1)
        distances = ((positions[i] - positions[j]).square().sum(1, keepdim=True) + 0.01).sqrt()
        energy = self.pair(distances).sum()  # made here
        (gradient,) = torch.autograd.grad(energy, positions, create_graph=True)  # made here
        return energy, -gradient


def relax(cluster, potential, steps, dt=1e-3):
    for step in range(steps):
        energy, forces = potential(cluster.positions)
        cluster.velocities = 0.9 * cluster.velocities + dt * forces
        cluster.positions = cluster.positions + dt * cluster.velocities
        if step % 500 == 0:
            print(f"{step:5d} energy {energy.item():.4f}")


if __name__ == "__main__":
    relax(Cluster(torch.randn(16, 3, requires_grad=True), torch.zeros(16, 3)), Potential().eval(), 4200)
