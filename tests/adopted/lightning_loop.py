"""A loop of Lightning trainers inside `main`, with parsed arguments and a loader that has a worker."""

import argparse

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import KFold
from torch.utils.data import DataLoader, Subset, TensorDataset


class Classifier(pl.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(64, 10)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


def fit(args, training, validation):
    checkpoint = pl.callbacks.ModelCheckpoint(monitor="val_loss")
    trainer = pl.Trainer(max_epochs=args.epochs, accelerator="cpu", logger=False, callbacks=[checkpoint])
    trainer.fit(
        Classifier(args.lr), DataLoader(training, 128, shuffle=True, num_workers=1), DataLoader(validation, 128)
    )
    return trainer.callback_metrics, checkpoint.best_model_path


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--lr", type=float, default=1e-2)
    args = parser.parse_args()
    pl.seed_everything(7, workers=True)
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
    for training, validation in KFold(2, shuffle=True).split(images):
        metrics, path = fit(args, Subset(digits, training), Subset(digits, validation))
        print("\nscore", metrics["val_loss"].item(), Classifier.load_from_checkpoint(path).layer.weight.sum().item())


if __name__ == "__main__":
    main()
