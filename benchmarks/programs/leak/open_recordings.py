"""Loader workers leave open each recording that they read from, and every open one has its own chunk buffer.

After: https://github.com/MannLabs/scPortrait/pull/327
Verdict: leak
Names: workers
"""

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Recording:
    """Stands in for a chunked array file."""

    def __init__(self, number):
        self.number, self.chunk = number, None

    def read(self, start, length):
        if self.chunk is None:
            self.chunk = np.random.default_rng(self.number).random((16, 6000), np.float32)  # made here
        return self.chunk[:, start : start + length].copy()


class Windows(Dataset):
    def __init__(self):
        self.handles = {}

    def __len__(self):
        return 200_000

    def __getitem__(self, index):
        if index not in self.handles:
            self.handles[index] = Recording(index)
        return self.handles[index].read(index % 4000, 1024), index % 5


class SleepStager(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv1d(16, 32, 9), nn.ReLU(), nn.Conv1d(32, 5, 9))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self.net(batch[0]).mean(-1), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    trainer = pl.Trainer(accelerator="cpu", max_steps=290, barebones=True)
    trainer.fit(SleepStager(), DataLoader(Windows(), batch_size=4, shuffle=True, num_workers=2))
