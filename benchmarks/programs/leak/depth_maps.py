"""A callback handles each predicted batch, but Trainer.predict also gathers them all to return them.

After: https://github.com/Lightning-AI/pytorch-lightning/issues/15656
Verdict: leak
Names: _predictions | predict_loop
"""

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import BasePredictionWriter
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Frames(Dataset):
    def __len__(self):
        return 1600

    def __getitem__(self, index):
        return torch.rand(3, 128, 128)


class Depth(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 24, 3, padding=1), nn.GELU(), nn.Conv2d(24, 4, 3, padding=1))

    def predict_step(self, batch, batch_idx):
        return nn.functional.pixel_shuffle(self.body(batch), 2)  # made here


class Nearest(BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, indices, batch, batch_idx, dataloader_idx):
        if batch_idx % 100 == 0:
            print(batch_idx, float(prediction.min()))


pl.Trainer(accelerator="cpu", callbacks=[Nearest("batch")], logger=False, enable_progress_bar=False).predict(
    Depth(), DataLoader(Frames(), batch_size=4)
)
