import os
import sys

from foldrunner import Trial, run_folds


def score(case, depth):
    return depth / 16 + int(case["image"][-6:-4]) % 4 / 16


def train(trial: Trial):
    depth = trial.params["depth"]
    if (trial.stage, trial.fold) == ("outer", 1) and not os.environ.get("MENDED"):
        raise ValueError("scan 2 has no label")
    scores = [score(case, depth) for case in trial.val]
    for epoch in range(trial.load_checkpoint() or 0, 2):
        trial.report(epoch, loss=1 / (epoch + 1))
        trial.save_checkpoint(epoch + 1)
    (trial.dir / "model.txt").write_text(str(depth + trial.fold))
    trial.save_predictions(scores)
    return {"dice": sum(scores) / len(scores) + (depth * (trial.fold + 1)) % 3 / 256, "model": f"depth {depth}"}


def predict(trial: Trial):
    depth = int((trial.dir / "model.txt").read_text())
    trial.save_predictions([score(case, depth) for case in trial.val])


if __name__ == "__main__":
    common = {"groups": "patient", "maximize": "dice", "gpus": 0, "out": sys.argv[1]}
    if sys.argv[1] == "search":
        run = run_folds(train, "cases.csv", cv=4, params={"depth": [1, 2, 3, 12]}, prune=True, **common)
        run.test(predict, {"East": "held_out.csv"}, gpus=0)
    else:
        run_folds(train, "cases.csv", cv=2, params={"depth": [4, 8]}, inner_cv=2, test="held_out.csv", **common)
