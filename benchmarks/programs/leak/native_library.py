"""A C library allocates at every call and never frees.

After: https://github.com/openvinotoolkit/openvino/issues/23316
Verdict: leak
Names: native
"""

import ctypes

import torch

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p


def decode(size):
    ctypes.memset(libc.malloc(size), 1, size)
    return torch.rand(64, 64)


model = torch.nn.Linear(64, 1)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(400):
    optimizer.zero_grad()
    model(decode(1_200_000)).square().mean().backward()
    optimizer.step()
