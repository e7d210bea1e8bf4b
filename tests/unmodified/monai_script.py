"""Tissue segmentation in the style of MONAI's tutorials: top-level code, loader workers and a best model on disk."""

import argparse
import os

import numpy as np
import torch
from monai.data import CacheDataset, DataLoader, decollate_batch
from monai.losses import DiceCELoss
from monai.metrics import DiceMetric
from monai.networks.nets import UNet
from monai.transforms import AsDiscrete, Compose, EnsureTyped, RandFlipd, RandScaleIntensityd
from monai.utils import set_determinism

parser = argparse.ArgumentParser()
parser.add_argument("--fold", type=int)
parser.add_argument("--output")
args = parser.parse_args()
os.environ["CUDA_VISIBLE_DEVICES"] = "0"
os.makedirs(args.output, exist_ok=True)
set_determinism(seed=0)

scans = np.load("slices.npz")
files = [{"image": image, "label": label} for image, label in zip(scans["image"], scans["label"], strict=True)]
is_val = scans["slab"] % 2 == args.fold
keys = ["image", "label"]
augment = Compose([EnsureTyped(keys), RandFlipd(keys, 0.5, 0), RandScaleIntensityd("image", 0.05, 0.5)])
train_set = CacheDataset([case for case, held in zip(files, is_val, strict=True) if not held], augment, progress=False)
train_loader = DataLoader(train_set, batch_size=4, shuffle=True, num_workers=2)
val_loader = DataLoader([case for case, held in zip(files, is_val, strict=True) if held], batch_size=4)

model = UNet(2, 1, 3, channels=(8, 16, 32), strides=(2, 2), num_res_units=1)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
loss_function = DiceCELoss(to_onehot_y=True, softmax=True)
dice_metric = DiceMetric(include_background=False)
post_pred, post_label = AsDiscrete(argmax=True, to_onehot=3), AsDiscrete(to_onehot=3)
best_metric = -1
for epoch in range(8):
    for batch in train_loader:
        optimizer.zero_grad()
        loss_function(model(batch["image"]), batch["label"]).backward()
        optimizer.step()
    with torch.no_grad():
        for batch in val_loader:
            outputs = [post_pred(one) for one in decollate_batch(model(batch["image"]))]
            dice_metric(outputs, [post_label(one) for one in decollate_batch(batch["label"])])
    metric = dice_metric.aggregate().item()
    dice_metric.reset()
    if metric > best_metric:
        best_metric = metric
        torch.save(model.state_dict(), os.path.join(args.output, "best_metric_model.pth"))
    print(f"current epoch: {epoch + 1} current mean dice: {metric:.4f}")
print(f"train completed, best_metric: {best_metric}")
