"""A featurizer remembers each molecule's graph as Python lists, in a screen where no molecule comes twice.

After: https://github.com/chemprop/chemprop/issues/32
Verdict: leak
Names: GRAPHS
"""

import random

import torch
from torch import nn

ELEMENTS, WIDTH = "CNOSPFI", 133
GRAPHS = {}


class Graph:
    def __init__(self, formula):
        self.atoms = [[0] * WIDTH for _ in formula]  # made here
        for position, (row, element) in enumerate(zip(self.atoms, formula, strict=True)):
            row[ELEMENTS.index(element)] = row[10 + position] = 1
        self.neighbours = [(position - 1) % len(formula) for position in range(len(formula))]


def featurize(formula):
    if formula not in GRAPHS:
        GRAPHS[formula] = Graph(formula)
    return GRAPHS[formula]


class Affinity(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.read = nn.Linear(WIDTH, 32), nn.Linear(32, 1)

    def forward(self, formula):
        graph = featurize(formula)
        hidden = self.embed(torch.tensor(graph.atoms, dtype=torch.float32)).relu()
        return self.read((hidden + hidden[graph.neighbours]).mean(0))


model, best = Affinity().eval(), (float("-inf"), "")
with torch.no_grad():
    for _ in range(9000):
        candidate = "".join(random.choices(ELEMENTS, k=random.randint(25, 50)))
        best = max(best, (model(candidate).item(), candidate))
print(best)
