"""After training, predictions for a test set are collected once and saved.

After: https://github.com/huggingface/transformers/issues/8476
Verdict: steady
"""

import torch
from torch import nn

model = nn.Linear(64, 4096)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(120):
    optimizer.zero_grad()
    model(torch.randn(64, 64)).square().mean().backward()
    optimizer.step()

predictions = []
with torch.inference_mode():
    for features in torch.utils.data.DataLoader(torch.randn(16_000, 64), batch_size=32):
        predictions.append(model(features).softmax(1))
print(len(predictions))
