"""A training script that knows nothing of foldrunner. It takes its fold as an option, and prints its score.

python tutorials/plain_script.py --fold 0 --lr 0.01
"""

import argparse

import torch
from sklearn.datasets import load_digits

parser = argparse.ArgumentParser()
parser.add_argument("--fold", type=int, choices=range(3), required=True)
parser.add_argument("--lr", type=float, required=True)
args = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
digits = load_digits()
images = torch.tensor(digits.data / 16, dtype=torch.float32, device=device)
labels = torch.tensor(digits.target, device=device)
is_val = torch.arange(len(labels), device=device) % 3 == args.fold

model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10)).to(device)
optimizer = torch.optim.Adam(model.parameters(), args.lr)
for epoch in range(100):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(images[~is_val]), labels[~is_val]).backward()
    optimizer.step()
    accuracy = (model(images[is_val]).argmax(1) == labels[is_val]).float().mean()
    print(f"Epoch {epoch}  Accuracy: {accuracy:.4f}")
