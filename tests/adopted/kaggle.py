"""A competition's script: a class of settings, one seed at the top, and out-of-fold arrays."""

import os
import random
import warnings

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm.auto import tqdm

warnings.filterwarnings("ignore")


class CFG:
    seed = 42
    folds = 3
    epochs = 2
    lr = 1e-2


def seed_everything(seed):
    random.seed(seed)
    os.environ["PYTHONHASHSEED"] = str(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    torch.backends.cudnn.deterministic = True


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, 16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 1))

    def forward(self, x):
        return self.layers(x).squeeze(1)


seed_everything(CFG.seed)
df = load_breast_cancer(as_frame=True).frame
FEATURES = [column for column in df.columns if column != "target"]
df[FEATURES] = (df[FEATURES] - df[FEATURES].mean()) / df[FEATURES].std()
for fold, (_, rows) in enumerate(StratifiedKFold(CFG.folds, shuffle=True).split(df, df.target)):
    df.loc[rows, "fold"] = fold


def tensors(part):
    return torch.tensor(part[FEATURES].values).float(), torch.tensor(part.target.values).float()


def run_fold(fold):
    model = Net(len(FEATURES))
    optimizer = torch.optim.Adam(model.parameters(), CFG.lr)
    for _ in tqdm(range(CFG.epochs)):
        for x, y in DataLoader(TensorDataset(*tensors(df[df.fold != fold])), 64, shuffle=True):
            if random.random() < 0.5:
                x = x + torch.tensor(np.random.normal(0, 0.1, x.shape)).float()
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(model(x), y).backward()
            optimizer.step()
    with torch.no_grad():
        return model, model.eval()(tensors(df[df.fold == fold])[0]).sigmoid().numpy()


oof, models = np.zeros(len(df)), []
for fold in range(CFG.folds):
    model, oof[df.fold == fold] = run_fold(fold)
    models.append(model)
    print("score", fold, roc_auc_score(df.target[df.fold == fold], oof[df.fold == fold]))
with torch.no_grad():
    ensemble = pd.DataFrame([model(tensors(df)[0]).numpy() for model in models]).mean()
print("score", roc_auc_score(df.target, oof), oof.sum(), ensemble.sum())
