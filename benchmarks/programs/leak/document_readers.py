"""A reader is opened for each document and registers its own close for the end of the process.

After: https://github.com/datalab-to/marker/issues/419
Verdict: leak
Names: atexit | .bitmaps
"""

import atexit

import numpy as np
import torch
from torch import nn


class Reader:
    def __init__(self, number):
        rng = np.random.default_rng(number)
        self.bitmaps = rng.integers(0, 256, (4, 768, 640), dtype=np.uint8)  # made here
        atexit.register(self.close)

    def __iter__(self):
        for bitmap in self.bitmaps:
            yield torch.from_numpy(bitmap)[None, None] / 255

    def close(self):
        self.bitmaps = None


def classify(layout, number):
    with torch.no_grad():
        return [int(layout(page).argmax()) for page in Reader(number)]


layout = nn.Sequential(
    nn.Conv2d(1, 16, 5, 3), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 5)
)
for number in range(240):
    kinds = classify(layout, number)
    if number % 60 == 0:
        print(number, kinds)
