"""A recurrent state is carried from step to step without being detached.

After: https://github.com/pytorch/pytorch/issues/13843
Verdict: leak
Names: `agent.state`
"""

import torch
from torch import nn


class Agent:
    def __init__(self):
        self.memory, self.policy = nn.GRUCell(64, 256), nn.Linear(256, 4)
        self.state = torch.zeros(256, 256)

    def act(self, observation):
        self.state = self.memory(observation, self.state)  # made here
        return self.policy(self.state.detach())


agent = Agent()
optimizer = torch.optim.Adam(agent.policy.parameters())
for _ in range(180):
    optimizer.zero_grad()
    agent.act(torch.randn(256, 64)).square().mean().backward()
    optimizer.step()
