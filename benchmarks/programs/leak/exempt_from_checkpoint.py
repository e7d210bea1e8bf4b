"""Part of a checkpointed block is exempted with pass-through hooks, which tie an output to its own graph node.

After: https://github.com/pytorch/pytorch/issues/115255
Verdict: leak
Names: native | saved_tensors_hooks
"""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def unchanged(tensor):
    return tensor


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        normed = self.norm(x)
        with torch.autograd.graph.saved_tensors_hooks(unchanged, unchanged):
            wide = self.up(normed).relu()  # made here
        return x + self.down(wide)


blocks = nn.ModuleList(Block(128) for _ in range(2))
optimizer = torch.optim.AdamW(blocks.parameters())
for step in range(300):
    hidden = target = torch.randn(4, 64, 128)
    for block in blocks:
        hidden = checkpoint(block, hidden, use_reentrant=False)
    loss = nn.functional.mse_loss(hidden, target.roll(1, 1))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 100 == 0:
        print(step, loss.item())
