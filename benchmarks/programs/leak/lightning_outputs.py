"""A LightningModule collects its steps' outputs and never clears them.

After: https://github.com/Lightning-AI/pytorch-lightning/issues/14270
Verdict: leak
Names: `segmenter.step_outputs`
"""

import pytorch_lightning as pl
import torch
from torch import nn


class Segmenter(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 100_000)
        self.step_outputs = []

    def training_step(self, batch, index):
        logits = self.layer(batch)
        self.step_outputs.append({"scores": logits.detach().sigmoid()})  # made here
        return logits.square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


segmenter = Segmenter()
trainer = pl.Trainer(max_epochs=4, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(segmenter, torch.utils.data.DataLoader(torch.rand(240, 8), batch_size=4))
