"""A Lightning callback feeds a GAN's samples to a torchmetrics KID, which stores every feature.

After: https://github.com/Lightning-AI/torchmetrics/issues/468
Verdict: leak
Names: real_features | fake_features | .kid
"""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.image.kid import KernelInceptionDistance


class Gan(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.g = nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 768), nn.Unflatten(1, (3, 16, 16)))
        self.d = nn.Sequential(nn.Flatten(), nn.Linear(768, 256), nn.LeakyReLU(0.2), nn.Linear(256, 1))

    def configure_optimizers(self):
        return torch.optim.Adam(self.g.parameters(), 2e-4), torch.optim.Adam(self.d.parameters(), 2e-4)

    def training_step(self, batch, _):
        opt_g, opt_d = self.optimizers()
        fake = self.g(torch.randn(len(batch[0]), 32))
        opt_d.zero_grad()
        self.manual_backward(F.softplus(self.d(fake.detach())).mean() + F.softplus(-self.d(batch[0])).mean())
        opt_d.step()
        opt_g.zero_grad()
        self.manual_backward(F.softplus(-self.d(fake)).mean())
        opt_g.step()
        return {"fake": fake.detach()}


class SampleQuality(pl.Callback):
    def __init__(self):
        embed = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Flatten()).requires_grad_(False)
        self.kid = KernelInceptionDistance(feature=embed, subsets=2, subset_size=50)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.kid.update(batch[0], real=True)  # made here
        self.kid.update(outputs["fake"], real=False)  # made here


if __name__ == "__main__":
    trainer = pl.Trainer(
        max_epochs=12,
        accelerator="cpu",
        callbacks=[SampleQuality()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Gan(), DataLoader(TensorDataset(torch.rand(2048, 3, 16, 16)), batch_size=64, shuffle=True))
