"""A torchmetrics AUROC is updated at each step and never reset.

After: https://github.com/Lightning-AI/torchmetrics/issues/1461
Verdict: leak
Names: `auroc
"""

import torch
from torch import nn
from torchmetrics.classification import BinaryAUROC

model, auroc = nn.Conv2d(1, 1, 1), BinaryAUROC()
sgd = torch.optim.SGD(model.parameters(), 1e-2)
for _epoch in range(5):
    for _ in range(50):
        images = torch.rand(2, 1, 256, 256)
        masks = (images > 0.5).long()
        logits = model(images)
        sgd.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits, masks.float()).backward()
        sgd.step()
        auroc.update(logits.detach().sigmoid(), masks)
