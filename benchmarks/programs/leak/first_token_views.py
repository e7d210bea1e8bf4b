"""Features are extracted with no optimizer or loader; each kept row is a view of all tokens.

After: https://github.com/ViCCo-Group/thingsvision/pull/150
Verdict: leak
Names: `features`
"""

import torch
from torch import nn

encoder, features = nn.Linear(512, 512), []
with torch.no_grad():
    for _ in range(200):
        tokens = encoder(torch.rand(8, 197, 512))
        features.append(tokens[:, 0])  # made here
print(torch.cat(features).shape)
