"""A MONAI SmartCacheDataset prepares replacements in a thread, and swaps a part of its cache after each epoch.

After: https://github.com/Project-MONAI/MONAI/issues/6812
Verdict: steady
"""

import torch
from monai.data import DataLoader, SmartCacheDataset
from monai.losses import DiceLoss
from monai.networks.nets import UNet
from monai.transforms import Compose, RandSpatialCropd, Transform


class Synthesize(Transform):
    def __call__(self, case):
        image = torch.rand(1, 96, 96, 96, generator=torch.Generator().manual_seed(case["seed"]))
        return {"image": image, "label": (image > 0.7).float()}


cases = SmartCacheDataset(
    [{"seed": seed} for seed in range(200)],
    Compose([Synthesize(), RandSpatialCropd(["image", "label"], 32)]),
    cache_num=24,
    replace_rate=0.25,
    progress=False,
)
unet = UNet(3, 1, 1, channels=(8, 16, 32), strides=(2, 2))
dice, optimizer = DiceLoss(sigmoid=True), torch.optim.Adam(unet.parameters())
loader = DataLoader(cases, batch_size=2, shuffle=True)

cases.start()
for epoch in range(20):
    for batch in loader:
        optimizer.zero_grad()
        loss = dice(unet(batch["image"]), batch["label"])
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: {loss.item():.3f}")
    cases.update_cache()
cases.shutdown()
