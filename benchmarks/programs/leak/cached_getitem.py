"""A dataset's items are cached without a bound, and it does not fit.

After: https://github.com/MoonshotAI/Kimi-Audio/issues/117
Verdict: leak
Names: `Recordings.__getitem__`
Memory: 800MiB
"""

import functools

import torch
from torch import nn


class Recordings(torch.utils.data.Dataset):
    def __len__(self):
        return 100_000

    @functools.cache  # noqa: B019
    def __getitem__(self, index):
        return {"audio": torch.rand(100_000), "label": index % 2}  # made here


model = nn.Linear(100_000, 2)
sgd = torch.optim.SGD(model.parameters(), 1e-6)
for batch in torch.utils.data.DataLoader(Recordings(), batch_size=4, shuffle=True):
    sgd.zero_grad()
    nn.functional.cross_entropy(model(batch["audio"]), batch["label"]).backward()
    sgd.step()
