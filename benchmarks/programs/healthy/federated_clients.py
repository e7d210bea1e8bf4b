"""A federated simulation gives a client its own model when it is first drawn; in time all of them have one.

After: https://github.com/Liangqiong/ViT-FL-main/issues/2
Verdict: steady
"""

import copy
import random

import torch
from torch import nn

CLIENTS, PER_ROUND, ROUNDS = 32, 6, 60


class Client:
    def __init__(self, template):
        self.model = copy.deepcopy(template)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9)
        self.x, self.y = torch.randn(32, 784), torch.randint(10, (32,))

    def fit(self, weights):
        self.model.load_state_dict(weights)
        for _ in range(2):
            nn.functional.cross_entropy(self.model(self.x), self.y).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self.model.state_dict()


class Server:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(784, 1400), nn.ReLU(), nn.Linear(1400, 10))
        self.clients = {}

    def round(self):
        updates = []
        for number in random.sample(range(CLIENTS), PER_ROUND):
            if number not in self.clients:
                self.clients[number] = Client(self.model)
            updates.append(self.clients[number].fit(self.model.state_dict()))
        self.model.load_state_dict({key: sum(update[key] for update in updates) / PER_ROUND for key in updates[0]})


random.seed(3)
server = Server()
for round_number in range(ROUNDS):
    server.round()
    print(f"round {round_number}: {len(server.clients)} clients seen")
