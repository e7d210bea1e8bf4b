"""A MONAI metric that keeps all predictions is never reset.

After: https://github.com/NRCan/geo-deep-learning/issues/582
Verdict: leak
Names: `experiment.metrics['auc']
"""

import torch
from monai.data import MetaTensor
from monai.metrics import ROCAUCMetric


class Experiment:
    def __init__(self):
        self.net = torch.nn.Conv2d(1, 1, 1)
        self.optimizer = torch.optim.Adam(self.net.parameters())
        self.metrics = {"auc": ROCAUCMetric()}

    def step(self):
        image = MetaTensor(torch.rand(1, 1, 512, 512))
        target = (image > 0.5).float()
        scores = self.net(image).sigmoid()
        self.optimizer.zero_grad()
        torch.nn.functional.mse_loss(scores, target).backward()
        self.optimizer.step()
        self.metrics["auc"](scores.detach().flatten(1), target.flatten(1))  # made here


experiment = Experiment()
for _ in range(180):
    experiment.step()
