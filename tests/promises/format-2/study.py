import os
import sys

from foldrunner import Search, Trial, run_folds


def score(case, depth):
    return depth / 16 + int(case["image"][-6:-4]) % 4 / 16


def train(trial: Trial):
    depth = trial.params["depth"]
    if (trial.stage, trial.fold) == ("outer", 1) and not os.path.exists("mended"):
        raise ValueError("scan 2 has no label")
    scores = [score(case, depth) for case in trial.val]
    for epoch in range(trial.load_checkpoint() or 0, 2):
        trial.report(epoch, loss=1 / (epoch + 1))
        trial.save_checkpoint(epoch + 1)
    trial.save_predictions([{"dice": value} for value in scores])
    return {"dice": sum(scores) / len(scores) + (depth * (trial.fold + 1)) % 3 / 256}


if __name__ == "__main__":
    common = {"groups": "patient", "maximize": "dice", "gpus": 0, "out": sys.argv[1]}
    if sys.argv[1] == "search":
        search = Search({"depth": [1, 2, 3, 4, 9, 12]}, n=6)
        run_folds(train, "cases.csv", cv=4, params=search, prune="folds", test="held_out.csv", **common)
    else:
        run_folds(train, "cases.csv", cv=2, params={"depth": [4, 8]}, inner_cv=2, test="held_out.csv", **common)
