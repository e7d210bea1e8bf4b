"""Sliding-window inference is flat over many small scans, until a whole-body one needs a huge output buffer.

After: https://github.com/Project-MONAI/MONAI/issues/6427
Verdict: spike
Memory: 1200MiB
"""

import torch
from monai.inferers import SlidingWindowInferer
from torch import nn

ORGANS = 32
shapes = [(48, 48, 48)] * 110
shapes[95] = (192, 192, 288)

net = nn.Sequential(nn.Conv3d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv3d(8, ORGANS, 1)).eval()
inferer = SlidingWindowInferer(roi_size=(48, 48, 48), overlap=0)

with torch.no_grad():
    for case, shape in enumerate(shapes):
        likeliest = inferer(torch.rand(1, 1, *shape), net).amax(1)
        print(f"case {case}: {likeliest.mean():.3f}")
