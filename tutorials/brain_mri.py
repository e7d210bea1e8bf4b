"""Cross-validates a grey- and white-matter segmentation on the MNI152 brain template.

The T1 image and tissue maps are the ICBM 152 Nonlinear Symmetrical atlas (2009a) of the McConnell Brain
Imaging Centre, Montreal Neurological Institute, as it ships inside nilearn. Nothing is downloaded.

    python tutorials/brain_mri.py
"""

import numpy as np

from foldrunner import Trial, run_folds

SLAB = 6  # neighbouring slices look alike, so they stay together
GAP = 1  # and a slice between two slabs is left out
TISSUES = ("grey", "white")


def load_slices() -> list[dict]:
    from nilearn import datasets

    t1, grey, white = (
        load(resolution=2).get_fdata(dtype=np.float32)[1:97, 2:114]  # sides that halve evenly
        for load in (datasets.load_mni152_template, datasets.load_mni152_gm_template, datasets.load_mni152_wm_template)
    )
    labels = np.argmax([1 - grey - white, grey, white], axis=0).astype(np.uint8)
    with_tissue = [z for z in range(t1.shape[2]) if (labels[..., z] == 2).sum() > 100]
    return [
        {"image": t1[None, ..., z].copy(), "label": labels[None, ..., z].copy(), "slab": n // (SLAB + GAP)}
        for n, z in enumerate(with_tissue)
        if n % (SLAB + GAP) < SLAB
    ]


def train(trial: Trial) -> dict[str, float]:
    # Imported here, torch and MONAI never load in the parent.
    import torch
    from monai.data import DataLoader, Dataset
    from monai.losses import DiceCELoss
    from monai.metrics import DiceMetric
    from monai.networks import one_hot
    from monai.networks.nets import UNet
    from monai.transforms import Compose, RandFlipd, RandScaleIntensityd

    augment = Compose(
        [RandFlipd(["image", "label"], prob=0.5, spatial_axis=0), RandScaleIntensityd("image", 0.05, 0.5)]
    )
    loader = DataLoader(Dataset(trial.train, augment), batch_size=4, shuffle=True)
    network = UNet(2, 1, 3, channels=(8, 16, 32), strides=(2, 2), num_res_units=1, norm="batch").to(trial.device)
    optimizer = torch.optim.Adam(network.parameters(), trial.params["lr"])
    loss_function = DiceCELoss(to_onehot_y=True, softmax=True)
    for epoch in range(trial.params["epochs"]):
        for batch in loader:
            optimizer.zero_grad()
            loss = loss_function(network(batch["image"].to(trial.device)), batch["label"].to(trial.device))
            loss.backward()
            optimizer.step()
        trial.report(epoch, loss=loss)
    torch.save(network.state_dict(), trial.dir / "weights.pt")

    dice = DiceMetric(include_background=False, reduction="mean_batch")
    network.eval()
    with torch.no_grad():
        for batch in DataLoader(trial.val, batch_size=4):
            predicted = network(batch["image"].to(trial.device)).argmax(1, keepdim=True).cpu()
            dice(one_hot(predicted, 3), one_hot(batch["label"], 3))
    return dict(zip(TISSUES, dice.aggregate(), strict=True))


if __name__ == "__main__":
    run = run_folds(
        train,
        load_slices(),
        cv=5,
        groups="slab",
        params={"lr": [1e-2, 1e-3], "epochs": 20},
        n_jobs=2,
        start_method="forkserver",
        out="runs/brain_mri",
    )
    print(
        run.summary()[["params.lr", "metric", "mean", "std", "ci_low", "ci_high", "done"]]
        .round(3)
        .to_string(index=False)
    )
    print("best for grey matter:", run.best("grey", mode="max").params)
