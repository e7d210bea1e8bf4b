"""A ring buffer is made with np.zeros, so its pages arrive only as the first lap writes them.

After: https://github.com/DLR-RM/stable-baselines3/issues/37
Verdict: steady
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn


@dataclass(frozen=True)
class Config:
    capacity: int = 10_000
    envs: int = 16
    steps: int = 1800
    gamma: float = 0.99


def learn(cfg: Config) -> None:
    rng = np.random.default_rng(0)
    screens = np.zeros((cfg.capacity, 4, 84, 84), np.uint8)
    rewards = np.zeros(cfg.capacity, np.float32)
    value = nn.Sequential(nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Flatten(), nn.Linear(6400, 1), nn.Flatten(0))
    optimizer = torch.optim.Adam(value.parameters(), 1e-4)
    for step in range(1, cfg.steps + 1):
        slots = np.arange((step - 1) * cfg.envs, step * cfg.envs) % cfg.capacity
        screens[slots] = rng.integers(0, 256, (cfg.envs, 4, 84, 84), dtype=np.uint8)
        rewards[slots] = rng.random(cfg.envs)
        if step % 4 == 0:
            picked = rng.integers(min(step * cfg.envs, cfg.capacity) - cfg.envs, size=32)
            with torch.no_grad():
                future = value(torch.from_numpy(screens[picked + cfg.envs]) / 255)
            target = torch.from_numpy(rewards[picked]) + cfg.gamma * future
            optimizer.zero_grad()
            nn.functional.smooth_l1_loss(value(torch.from_numpy(screens[picked]) / 255), target).backward()
            optimizer.step()


if __name__ == "__main__":
    learn(Config())
