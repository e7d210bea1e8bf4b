"""An experiment is repeated over seeds; each result keeps a scoring method of its model, and so the whole run.

After: https://github.com/Lightning-AI/pytorch-lightning/issues/4231
Verdict: leak
Names: results
"""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regressor(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2000, 640), nn.ReLU(), nn.Linear(640, 1))  # made here

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-4)

    @torch.no_grad()
    def error(self, genes, response):
        return (self.net(genes) - response).abs().mean().item()


def run(seed, train, test):
    pl.seed_everything(seed, verbose=False)
    model = Regressor()
    pl.Trainer(accelerator="cpu", max_epochs=2, barebones=True).fit(model, DataLoader(train, 16, shuffle=True))
    return {"seed": seed, "mae": model.error(*test), "scorer": model.error}


def main():
    genes, response = torch.randn(96, 2000), torch.randn(96, 1)
    results = []
    for seed in range(24):
        results.append(run(seed, TensorDataset(genes[:64], response[:64]), (genes[64:], response[64:])))
        print(seed, results[-1]["mae"])
    print("mean error", sum(result["mae"] for result in results) / len(results))


if __name__ == "__main__":
    main()
