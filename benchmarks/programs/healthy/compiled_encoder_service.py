"""A compiled encoder answers requests padded to three lengths, each of which is compiled when it first comes.

After: https://github.com/pytorch/pytorch/issues/128424
Verdict: steady
"""

import random

import torch
from torch import nn

BUCKETS = (32, 64, 128)


def requests():
    rng = random.Random(0)
    for n in range(1500):
        yield torch.randint(1, 1000, (rng.randint(4, min(128, 16 + n)),))


encoder = nn.Sequential(
    nn.Embedding(1000, 256),
    *(nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256)) for _ in range(4)),
).eval()
fast = torch.compile(encoder, backend="aot_eager", dynamic=False)

norms = []
with torch.no_grad():
    for tokens in requests():
        length = next(bucket for bucket in BUCKETS if bucket >= len(tokens))
        padded = nn.functional.pad(tokens, (0, length - len(tokens)))
        norms.append(fast(padded)[: len(tokens)].mean(0).norm().item())
print(sum(norms) / len(norms))
