"""A dataset's transforms write the decoded image into its own annotation record, inside the loader's processes.

After: https://github.com/WenmuZhou/DBNet.pytorch/issues/155
Verdict: leak
Names: workers
"""

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset


def decode(record):
    pixels = np.random.default_rng(record["id"]).integers(0, 256, (256, 320, 3), dtype=np.uint8)
    record["image"] = Image.fromarray(pixels)
    return record


def shrink(record):
    record["input"] = np.asarray(record["image"].resize((64, 64)), np.float32).transpose(2, 0, 1) / 255
    return record


class Signs(Dataset):
    def __init__(self, count):
        self.records = [{"id": i, "label": i % 7} for i in range(count)]

    def __len__(self):
        return len(self.records)

    def __getitem__(self, i):
        record = shrink(decode(self.records[i]))
        return record["input"], record["label"]


if __name__ == "__main__":
    net = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.AdaptiveMaxPool2d(1), nn.Flatten())
    opt = torch.optim.RMSprop(net.parameters(), 1e-3)
    for images, labels in DataLoader(Signs(1000), batch_size=4, shuffle=True, num_workers=2):
        opt.zero_grad()
        nn.functional.cross_entropy(net(images), labels).backward()
        opt.step()
