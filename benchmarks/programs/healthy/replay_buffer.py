"""A bounded replay buffer fills during the first half of the run.

After: https://github.com/MishaLaskin/curl/issues/10
Verdict: steady
"""

import collections
import random

import torch
from torch import nn

replay, critic = collections.deque(maxlen=300), nn.Linear(512, 1)
adam = torch.optim.Adam(critic.parameters())
for _ in range(600):
    replay.append(torch.rand(512, 512))
    adam.zero_grad()
    critic(random.choice(replay)).square().mean().backward()
    adam.step()
