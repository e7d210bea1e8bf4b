"""A MONAI runtime cache fills as a weighted sampler happens upon each scan, quickly at first and then not at all.

After: https://github.com/Project-MONAI/MONAI/pull/5365
Verdict: steady
"""

import torch
from monai.data import CacheDataset, DataLoader
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.transforms import Compose, Lambdad, RandSpatialCropd, ScaleIntensityd
from torch.utils.data import WeightedRandomSampler

SCANS = 20


def read(number):
    return torch.rand(1, 128, 128, 128, generator=torch.Generator().manual_seed(number))


transform = Compose([Lambdad("image", read), ScaleIntensityd("image"), RandSpatialCropd("image", (24, 24, 24))])
records = [{"image": number} for number in range(SCANS)]
dataset = CacheDataset(records, transform, runtime_cache="threads", copy_cache=False, progress=False)
weights = [1.5 if number % 3 else 1.0 for number in range(SCANS)]
sampler = WeightedRandomSampler(weights, 50, generator=torch.Generator().manual_seed(1))
loader = DataLoader(dataset, batch_size=1, sampler=sampler)

net = UNet(3, 1, 1, channels=(8, 16, 32), strides=(2, 2))
optimizer, criterion = torch.optim.Adam(net.parameters()), DiceCELoss(sigmoid=True)
for epoch in range(6):
    for batch in loader:
        image = batch["image"].as_tensor()
        loss = criterion(net(image), (image > 0.7).float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(epoch, loss.item())
