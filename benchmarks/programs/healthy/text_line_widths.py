"""A recognizer reads text lines of many widths, and the CPU backend caches kernels for each new shape.

After: https://github.com/pytorch/pytorch/issues/27971
Verdict: steady
"""

import random

import torch
from PIL import Image
from torch import nn


class Recognizer:
    def __init__(self):
        layers = []
        for before, after in [(1, 16), (16, 32), (32, 48), (48, 64)]:
            layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d((2, 1))]
        self.net = nn.Sequential(*layers, nn.Conv2d(64, 40, (2, 3))).eval()

    @torch.no_grad()
    def __call__(self, line):
        pixels = torch.frombuffer(bytearray(line.tobytes()), dtype=torch.uint8).view(1, 1, line.height, line.width)
        return self.net(pixels.expand(2, -1, -1, -1) / 255).mean(0).argmax(0).flatten().unique_consecutive().tolist()


random.seed(0)
recognize, characters = Recognizer(), 0
for _ in range(520):
    characters += len(recognize(Image.effect_noise((random.randrange(80, 480, 10), 32), 60)))
print(characters, "characters")
