"""Validation starts after some Ignite epochs, loads its full-size images once, and memory stays at the new level.

After: https://github.com/open-mmlab/mmsegmentation/issues/2144
Verdict: steady
"""

from functools import cached_property

import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import ConfusionMatrix, mIoU
from torch import nn

CLASSES = 8


class Streets:
    def crops(self):
        return [(torch.rand(4, 3, 96, 96), torch.randint(CLASSES, (4, 96, 96))) for _ in range(16)]

    @cached_property
    def full_size(self):
        return [(torch.rand(1, 3, 384, 640), torch.randint(CLASSES, (1, 384, 640))) for _ in range(20)]


data = Streets()
model = nn.Sequential(nn.Conv2d(3, 24, 4, 4), nn.ReLU(), nn.Conv2d(24, CLASSES * 16, 3, padding=1), nn.PixelShuffle(4))
trainer = create_supervised_trainer(model, torch.optim.AdamW(model.parameters()), nn.CrossEntropyLoss())
evaluator = create_supervised_evaluator(model, {"mIoU": mIoU(ConfusionMatrix(CLASSES))})


@trainer.on(Events.EPOCH_COMPLETED(every=4))
def validate(engine):
    print(engine.state.epoch, float(evaluator.run(data.full_size).metrics["mIoU"]))


trainer.run(data.crops(), max_epochs=14)
