"""A dataset is read into memory whole, and does not fit.

After: https://github.com/pytorch/pytorch/issues/2052
Verdict: too_big
Memory: 800MiB
"""

import numpy as np
import torch


class Volumes(torch.utils.data.Dataset):
    def __init__(self, count):
        generator = np.random.default_rng(0)
        self.volumes = [generator.random((128, 128, 32)) for _ in range(count)]


volumes = Volumes(2000)
