"""A forward hook appends to its layer, and nothing empties that.

After: https://github.com/meta-pytorch/opacus/issues/176
Verdict: leak
Names: `network.encoder[0].activations`
"""

import torch
from torch import nn


def keep_output(layer, inputs, output):
    layer.activations.append(output.detach().clone())  # made here


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 2048), nn.ReLU())
        self.head = nn.Linear(2048, 2)

    def forward(self, features):
        return self.head(self.encoder(features))


network = Network()
network.encoder[0].activations = []
network.encoder[0].register_forward_hook(keep_output)
sgd = torch.optim.SGD(network.parameters(), 1e-3)
for _ in range(250):
    sgd.zero_grad()
    network(torch.rand(192, 64)).square().mean().backward()
    sgd.step()
