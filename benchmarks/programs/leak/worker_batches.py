"""Batches that a loader worker made, in shared memory, are kept unread.

After: https://github.com/argonne-lcf/dlio_benchmark/issues/165
Verdict: leak
Names: `all_masks`
"""

import torch
from torch import nn


class Scans(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return torch.rand(16), torch.ones(512, 512)


model, all_masks = nn.Linear(16, 1), []
sgd = torch.optim.SGD(model.parameters(), 1e-3)
for features, masks in torch.utils.data.DataLoader(Scans(), batch_size=2, num_workers=1):  # made here
    sgd.zero_grad()
    model(features).square().mean().backward()
    sgd.step()
    all_masks.append(masks)
