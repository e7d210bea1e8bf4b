"""An lru_cache of decoded shards fills, and then only replaces its entries.

After: https://github.com/deepmodeling/deepmd-kit/pull/4616
Verdict: steady
"""

import functools
import random

import numpy as np
import torch


@functools.lru_cache(maxsize=128)
def shard(number):
    return np.full((512, 1024), number / 1000, np.float32)


model = torch.nn.Linear(1024, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-5)
for _ in range(500):
    optimizer.zero_grad()
    model(torch.from_numpy(shard(random.randrange(1000)))).square().mean().backward()
    optimizer.step()
