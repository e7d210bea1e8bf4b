"""An agent keeps log-probabilities with their graphs for an episode, and then learns from them.

After: https://github.com/facebookresearch/hanabi_SAD/issues/14
Verdict: steady
"""

import torch
from torch import nn

policy = nn.Sequential(nn.Linear(2048, 32), nn.Tanh(), nn.Linear(32, 3))
optimizer = torch.optim.Adam(policy.parameters())
for episode in range(14):
    log_probabilities = []
    for _ in range(min(40 + 25 * episode, 140)):  # episodes lengthen as the agent learns, up to a limit
        choice = torch.distributions.Categorical(logits=policy(torch.rand(128, 2048)))
        log_probabilities.append(choice.log_prob(choice.sample()))
    optimizer.zero_grad()
    torch.stack(log_probabilities).mean().neg().backward()
    optimizer.step()
