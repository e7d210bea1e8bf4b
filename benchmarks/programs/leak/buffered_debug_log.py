"""Debug records carry tensors as arguments, into a MemoryHandler that has no target and so never empties.

After: https://github.com/Tribler/tribler/pull/8530
Verdict: leak
Names: flight_recorder | .handlers | MemoryHandler
"""

import logging
from logging.handlers import MemoryHandler

import torch
from torch import nn

log = logging.getLogger("denoiser")


def set_up_logging():
    flight_recorder = MemoryHandler(capacity=20)
    log.addHandler(flight_recorder)
    log.setLevel(logging.DEBUG)


def fit(steps):
    net = nn.Sequential(nn.Conv1d(2, 4, 9, padding=4), nn.PReLU(), nn.Conv1d(4, 2, 9, padding=4))
    optimizer = torch.optim.AdamW(net.parameters())
    for step in range(steps):
        clean = torch.randn(8, 2, 12000).cumsum(2) / 100
        residual = net(clean + 0.1 * torch.randn_like(clean)) - clean  # made here
        residual.abs().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        log.debug("step %d, residual %s", step, residual.detach())


if __name__ == "__main__":
    set_up_logging()
    fit(380)
