"""A function's default list collects images from every call.

After: https://github.com/mistralai/mistral-inference/pull/281
Verdict: leak
Names: with_context | `context`
"""

import numpy as np
import torch


def with_context(image, context=[]):  # noqa: B006
    context.append(image)
    return np.mean(context[-2:], axis=0)


generator = np.random.default_rng(0)
weights = torch.zeros(512, requires_grad=True)
optimizer = torch.optim.Adagrad([weights])
for _ in range(220):
    frame = generator.random((512, 512))  # made here
    loss = (torch.from_numpy(with_context(frame)).float() @ weights - 1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
