"""A dataset holds nibabel images, each of which caches its array once it is read.

After: https://github.com/dipy/dipy/pull/2029
Verdict: leak
Names: `scans.images`
Memory: 900MiB
"""

import io

import nibabel
import numpy as np
import torch

FILE = nibabel.Nifti1Image(np.ones((96, 96, 48), np.uint8), np.eye(4)).to_bytes()


class Scans(torch.utils.data.Dataset):
    def __init__(self):
        self.images = [nibabel.Nifti1Image.from_stream(io.BytesIO(FILE)) for _ in range(900)]

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return torch.tensor(self.images[index].get_fdata()[..., 24], dtype=torch.float32)  # made here


scans, model = Scans(), torch.nn.Linear(96, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
for slices in torch.utils.data.DataLoader(scans, shuffle=True):
    model(slices).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
