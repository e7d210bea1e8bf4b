"""The demo's task: ordinary MONAI code. Only trials import this module."""

from __future__ import annotations

import torch
from ignite.engine import Events
from monai.data.dataloader import DataLoader
from monai.data.dataset import CacheDataset
from monai.engines.trainer import SupervisedTrainer
from monai.losses.dice import DiceLoss
from monai.metrics.meandice import DiceMetric
from monai.networks.nets.unet import UNet
from monai.transforms.compose import Compose
from monai.transforms.io.dictionary import LoadImaged
from monai.transforms.utility.dictionary import EnsureTyped

from foldrunner import Trial


def train(trial: Trial) -> dict[str, float]:
    keys = ["image", "label"]
    load = Compose([LoadImaged(keys, ensure_channel_first=True), EnsureTyped(keys, track_meta=False)])
    network = UNet(3, in_channels=1, out_channels=1, channels=(8, 16, 32), strides=(2, 2)).to(trial.device)
    trainer = SupervisedTrainer(
        device=torch.device(trial.device),
        max_epochs=trial.params["epochs"],
        train_data_loader=DataLoader(CacheDataset(trial.train, load, progress=False), batch_size=4, shuffle=True),
        network=network,
        optimizer=torch.optim.Adam(network.parameters(), trial.params["lr"]),
        loss_function=DiceLoss(sigmoid=True),
        decollate=False,
    )
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED, lambda engine: trial.report(engine.state.epoch, loss=engine.state.output["loss"])
    )
    trainer.run()

    dice = DiceMetric()
    network.eval()
    with torch.no_grad():
        for batch in DataLoader(CacheDataset(trial.val, load, progress=False), batch_size=4):
            dice(network(batch["image"].to(trial.device)) > 0, batch["label"].to(trial.device))
    return {"dice": float(dice.aggregate())}  # type: ignore[arg-type]
