"""Batches are drawn from a memory-mapped file, whose pages count as resident once they are read.

After: https://github.com/karpathy/nanoGPT/pull/428
Verdict: steady
"""

import tempfile

import numpy as np
import torch
from torch import nn

vocab, block, batch_size, iters = 256, 64, 32, 400
rng = np.random.default_rng(0)

with tempfile.TemporaryFile() as f:
    for _ in range(120):
        rng.integers(vocab, size=2**20, dtype=np.uint16).tofile(f)
    f.flush()
    data = np.memmap(f, np.uint16, "r")

    lm = nn.Sequential(nn.Embedding(vocab, 64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, vocab))
    opt = torch.optim.AdamW(lm.parameters(), 3e-4)
    for it in range(iters):
        starts = rng.integers(len(data) - block - 1, size=batch_size)
        rows = torch.from_numpy(np.stack([data[s : s + block + 1] for s in starts]).astype(np.int64))
        loss = nn.functional.cross_entropy(lm(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
        opt.zero_grad()
        loss.backward()
        opt.step()
        if it % 250 == 0:
            print(it, loss.item())
