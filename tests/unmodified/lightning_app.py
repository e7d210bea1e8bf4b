"""Tissue segmentation as a Hydra app, with Lightning's DDP on two processes, its logger and its checkpoints."""

import hydra
import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Segmenter(pl.LightningModule):
    def __init__(self, width=8):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Conv2d(1, width, 3, padding=1), nn.ReLU(), nn.Dropout(0.1), nn.Conv2d(width, 3, 1))

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("val/accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 5e-2)


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(cfg):
    pl.seed_everything(cfg.seed, workers=True)
    scans = np.load(cfg.data.file)
    images, labels = torch.from_numpy(scans["image"]), torch.from_numpy(scans["label"][:, 0]).long()
    is_val = torch.from_numpy(scans["slab"] % 2 == cfg.data.fold)
    trainer = hydra.utils.instantiate(cfg.trainer)
    trainer.fit(
        Segmenter(),
        DataLoader(TensorDataset(images[~is_val], labels[~is_val]), batch_size=2, shuffle=True),
        DataLoader(TensorDataset(images[is_val], labels[is_val]), batch_size=2),
    )
    accuracy = trainer.callback_metrics["val/accuracy"].item()
    trainer.print(f"accuracy: {accuracy}")
    return accuracy


if __name__ == "__main__":
    main()
