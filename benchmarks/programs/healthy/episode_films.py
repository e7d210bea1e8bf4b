"""A wrapper holds an episode's rendered frames until it ends; the episodes differ in length.

After: https://github.com/isaac-sim/IsaacLab-Arena/pull/1000
Verdict: steady
"""

import os

import numpy as np
import torch
from torch import nn


class Arm:
    def reset(self, horizon):
        self.left, self.pose = horizon, np.zeros(12, np.float32)
        return self.pose

    def step(self, action):
        self.left -= 1
        self.pose = np.tanh(self.pose + action)
        return self.pose, self.left == 0

    def render(self):
        return np.random.default_rng(self.left).integers(0, 256, (480, 640, 3), dtype=np.uint8)


class Filmed:
    def __init__(self, env, sink):
        self.env, self.sink, self.film = env, sink, []

    def reset(self, horizon):
        return self.env.reset(horizon)

    def step(self, action):
        pose, done = self.env.step(action)
        self.film.append(self.env.render())
        if done:
            self.sink.writelines(frame.tobytes() for frame in self.film)
            self.film = []
        return pose, done


actor = nn.Sequential(nn.Linear(12, 2048), nn.Tanh(), nn.Linear(2048, 2048), nn.Tanh(), nn.Linear(2048, 12))
with open(os.devnull, "wb") as sink, torch.no_grad():
    env = Filmed(Arm(), sink)
    for horizon in (150, 260, 190, 300, 120, 280, 210, 160, 290, 240):
        pose, done = env.reset(horizon), False
        while not done:
            pose, done = env.step(actor(torch.from_numpy(pose)).numpy())
