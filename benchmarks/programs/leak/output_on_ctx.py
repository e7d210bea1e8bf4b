"""An autograd Function sets its own output on ctx.

After: https://github.com/pytorch/pytorch/issues/25340
Verdict: leak
Names: ctx | garbage collection
"""

import torch


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        ctx.result = values * values.sigmoid()  # made here
        return ctx.result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.result > 0)


layer = torch.nn.Linear(32, 1024)
optimizer = torch.optim.SGD(layer.parameters(), 1e-3)
for _ in range(250):
    optimizer.zero_grad()
    Swish.apply(layer(torch.randn(512, 32))).mean().backward()
    optimizer.step()
