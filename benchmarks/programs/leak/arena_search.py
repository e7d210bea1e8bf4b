"""One tree search plays all games of a match, and its tables keep a few small arrays per position ever seen.

After: https://github.com/suragnair/alpha-zero-general/issues/24
Verdict: leak
Names: move_priors | visit_counts
"""

import numpy as np
import torch
from torch import nn

MOVES = 4096
rng = np.random.default_rng(1)


class Search:
    def __init__(self, policy):
        self.policy = policy
        self.move_priors = {}
        self.visit_counts = {}

    def simulate(self, line):
        while line in self.move_priors:
            move = int(np.argmax(self.move_priors[line] / (1 + self.visit_counts[line])))
            self.visit_counts[line][move] += 1
            line = (*line, move)
        board = torch.bincount(torch.tensor(line) % 128, minlength=128).float()
        with torch.no_grad():
            chances = self.policy(board).softmax(0).numpy()
        self.move_priors[line] = chances / chances.sum()  # made here
        self.visit_counts[line] = np.full(MOVES, 0, np.int16)  # made here

    def choose(self, line):
        for _ in range(25):
            self.simulate(line)
        return int(self.visit_counts[line].argmax())


player = Search(nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, MOVES)))
for game in range(32):
    line = (int(rng.integers(MOVES)),)
    while len(line) < 21:
        line = (*line, player.choose(line))
    print("game", game, "ended on", line[-1])
