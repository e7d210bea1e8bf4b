"""A tabular model scores a stream in chunks, and a wide DataFrame of each chunk is held for a report.

After: https://github.com/salesforce/ml4ir/pull/93
Verdict: leak
Names: scored_parts
"""

import argparse

import numpy as np
import pandas as pd
import torch
from torch import nn


def chunks(count, rows):
    rng = np.random.default_rng(0)
    for _ in range(count):
        yield pd.DataFrame(rng.normal(size=(rows, 40))).add_prefix("x")


def score(model, frame):
    with torch.no_grad():
        chances = model(torch.tensor(frame.to_numpy(), dtype=torch.float32)).softmax(1)
    return pd.DataFrame(chances.numpy().astype("float64")).add_prefix("p")  # made here


def run(args):
    model = nn.Sequential(nn.Linear(40, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 200))
    scored_parts = []
    for frame in chunks(args.chunks, args.rows):
        scored_parts.append(score(model, frame))
    print("mean of p0:", np.mean([part["p0"].mean() for part in scored_parts]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--chunks", type=int, default=150)
    parser.add_argument("--rows", type=int, default=1000)
    run(parser.parse_args())
