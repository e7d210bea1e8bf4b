"""A MONAI CacheDataset is filled, and training follows.

After: https://github.com/Project-MONAI/MONAI/issues/3116
Verdict: steady
"""

import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader

chain = transforms.Compose(
    [
        transforms.Lambdad("image", lambda seed: torch.rand(1, 640, 640)),
        transforms.ScaleIntensityd("image"),
        transforms.RandSpatialCropd("image", (32, 32)),
    ]
)
cases = CacheDataset([{"image": number} for number in range(160)], chain, progress=False)
model = torch.nn.Conv2d(1, 4, 3)
optimizer = torch.optim.Adam(model.parameters())
for _epoch in range(3):
    for batch in DataLoader(cases, batch_size=4, shuffle=True):
        optimizer.zero_grad()
        model(batch["image"]).square().mean().backward()
        optimizer.step()
