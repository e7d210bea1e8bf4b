"""A sweep builds and frees a model per trial; the first trials get wider, and the rest tune the rate.

After: https://github.com/optuna/optuna/issues/1178
Verdict: steady
"""

import gc

import torch
from sklearn.datasets import make_classification
from sklearn.model_selection import train_test_split
from torch import nn

X, y = make_classification(1200, 64, n_informative=20, random_state=0)
X_fit, X_val, y_fit, y_val = map(torch.tensor, train_test_split(X.astype("float32"), y, test_size=240, random_state=0))


def objective(width, lr):
    mlp = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2))
    optimizer = torch.optim.Adam(mlp.parameters(), lr)
    for rows in torch.randperm(len(X_fit)).split(96):
        optimizer.zero_grad()
        nn.functional.cross_entropy(mlp(X_fit[rows]), y_fit[rows]).backward()
        optimizer.step()
    with torch.no_grad():
        return (mlp(X_val).argmax(1) == y_val).float().mean().item()


trials = [(width, 1e-3) for width in (256, 512, 1024, 1536, 2048)] + [(2048, 3e-3 / 1.5**k) for k in range(9)]
accuracy = {}
for trial in trials:
    accuracy[trial] = objective(*trial)
    gc.collect()
print("best:", max(accuracy, key=accuracy.get))
