"""Each persistent worker fills a cache of its own with random crops, without end.

After: https://github.com/pytorch/pytorch/issues/5902
Verdict: leak
Names: workers
"""

import random
import time

import numpy as np
import torch


class Crops(torch.utils.data.Dataset):
    cache = {}  # noqa: RUF012

    def __len__(self):
        return 80

    def __getitem__(self, index):
        key = (index, random.random())
        self.cache[key] = np.ones((256, 256))
        return self.cache[key][0, :8].astype(np.float32)


model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
loader = torch.utils.data.DataLoader(Crops(), batch_size=4, num_workers=2, persistent_workers=True)
for _epoch in range(10):
    for crops in loader:
        time.sleep(0.02)  # stands for a step on a GPU
        model(crops).mean().backward()
        optimizer.step()
