"""Loader workers copy a long list of Python strings as they read it.

After: https://github.com/pytorch/pytorch/issues/20433
Verdict: leak
Names: workers
"""

import time

import torch


class Captions(torch.utils.data.Dataset):
    def __init__(self):
        self.captions = [f"{number:01000}" for number in range(250_000)]

    def __len__(self):
        return len(self.captions)

    def __getitem__(self, index):
        return len(self.captions[index])


for _ in torch.utils.data.DataLoader(Captions(), batch_size=1000, num_workers=2):
    time.sleep(0.025)  # stands for a step on a GPU
