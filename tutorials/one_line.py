"""Builds a MONAI trainer per fold, and prints the memory in use after each. With --isolated, it stays flat.

A finished trainer refers to itself, so it keeps its network and optimizer until Python's next full collection. That
comes by the number of objects and not by their size, and can take many folds.
"""

import sys

import psutil
import torch
from monai.engines import SupervisedTrainer
from monai.networks.nets import FullyConnectedNet

from foldrunner import isolated

torch.manual_seed(0)
images, labels = torch.rand(24, 2000), torch.rand(24, 2000)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def train(fold: int) -> tuple[float, int]:
    rows = torch.arange(24) % 6 != fold
    network = FullyConnectedNet(2000, 2000, [2000]).to(device)
    trainer = SupervisedTrainer(
        device=device,
        max_epochs=2,
        train_data_loader=[{"image": images[rows], "label": labels[rows]}],
        network=network,
        optimizer=torch.optim.Adam(network.parameters()),
        loss_function=torch.nn.MSELoss(),
    )
    trainer.logger.disabled = True
    trainer.run()
    in_use = torch.cuda.memory_allocated() if device.type == "cuda" else psutil.Process().memory_info().rss
    return trainer.state.output[0]["loss"], in_use


if "--isolated" in sys.argv:
    train = isolated(train)  # the one line; `@isolated` above `def train` does the same

for fold in range(6):
    loss, in_use = train(fold)
    print(
        f"fold {fold}: loss {loss:.4f}, {in_use / 2**20:.0f} MiB of {'GPU memory' if device.type == 'cuda' else 'RAM'}"
    )
