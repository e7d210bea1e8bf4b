"""A MONAI segmentation app, configured by conf/ and cross-validated by the launcher.

python tutorials/hydra_app.py lr=1e-2,1e-3 model=unet,segresnet
"""

import csv
import logging
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.utils import instantiate
from omegaconf import DictConfig

from foldrunner import current_trial
from foldrunner.demo.volumes import write_volumes

log = logging.getLogger(__name__)


class GenerateVolumes(Callback):
    """Writes the generated data before the launcher splits it."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        listing = Path(config.data.list).absolute()
        if not listing.exists():
            cases = write_volumes(listing.parent)
            with open(listing, "w", newline="") as file:
                writer = csv.DictWriter(file, list(cases[0]))
                writer.writeheader()
                writer.writerows(cases)


@hydra.main(config_path="../conf", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> dict[str, float]:
    # Imported here, so that the process that runs the sweep does not pay for them.
    import torch
    from monai.data import CacheDataset, DataLoader
    from monai.losses import DiceLoss
    from monai.metrics import DiceMetric
    from monai.transforms import Compose, EnsureTyped, LoadImaged

    trial = current_trial()
    log.info("Fold %d: %d training and %d validation cases", cfg.fold, len(trial.train), len(trial.val))
    keys = ["image", "label"]
    load = Compose([LoadImaged(keys, ensure_channel_first=True), EnsureTyped(keys, track_meta=False)])
    training, validation = (CacheDataset(cases, load, progress=False) for cases in (trial.train, trial.val))
    batches = DataLoader(training, batch_size=cfg.batch_size, shuffle=True, num_workers=cfg.loader_workers)

    network = instantiate(cfg.model, _convert_="all").to(trial.device)
    optimizer = torch.optim.Adam(network.parameters(), cfg.lr)
    criterion = DiceLoss(sigmoid=True)
    for epoch in range(cfg.epochs):
        for batch in batches:
            optimizer.zero_grad()
            loss = criterion(network(batch["image"].to(trial.device)), batch["label"].to(trial.device))
            loss.backward()
            optimizer.step()
        trial.report(epoch, loss=loss)
    torch.save(network.state_dict(), Path(HydraConfig.get().runtime.output_dir, "weights.pt"))

    dice = DiceMetric()
    network.eval()
    with torch.no_grad():
        for batch in DataLoader(validation, batch_size=cfg.batch_size):
            dice(network(batch["image"].to(trial.device)) > 0, batch["label"].to(trial.device))
    return {"dice": float(dice.aggregate())}


if __name__ == "__main__":
    main()
