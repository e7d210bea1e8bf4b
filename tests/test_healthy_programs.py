"""Programs in other people's styles, with nothing wrong in them: none is refused, warned of or trained twice."""

import pytest

KAGGLE = """
import glob, logging, os, pickle
import numpy as np, pandas as pd
from foldrunner import run_folds

class CFG:
    seed, n_fold, target, output = 42, 2, "label", "./"

def get_logger(filename=CFG.output + "train"):
    logger = logging.getLogger(__name__)
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.FileHandler(f"{filename}.log"))
    return logger

LOGGER = get_logger()
train_df = pd.read_csv("input/train.csv")
train_df["path"] = sorted(glob.glob("input/images/*.npy"))

def train_loop(trial):
    CFG.lr = trial.params["lr"]
    valid = train_df.iloc[trial.val_indices].reset_index(drop=True)
    valid["pred"] = [float(open(path).read()) * CFG.lr for path in valid.path]
    name = CFG.output + f"lr{CFG.lr}_fold{trial.fold}_best.pth"
    for epoch in range(3):
        LOGGER.info("epoch %d", epoch)
        with open(name, "wb") as file:
            pickle.dump({"epoch": epoch, "predictions": valid.pred.values}, file)
    trial.save_predictions(pickle.load(open(name, "rb"))["predictions"])
    return np.abs(valid.pred - valid[CFG.target]).mean()

if __name__ == "__main__":
    run = run_folds(train_loop, train_df, cv=CFG.n_fold, params={"lr": [1, 2]}, minimize="score", out="run")
    run.predictions().to_csv(CFG.output + "oof_df.csv")
    LOGGER.info("%s %s", train_df[CFG.target].mean(), os.listdir("."))
"""

ARGUMENTS = """
import argparse, csv, json, os, shutil, time
from foldrunner import run_folds

parser = argparse.ArgumentParser()
parser.add_argument("--out-dir", default="exp")
parser.add_argument("--lr", type=float, default=0.1)
args = parser.parse_args()
os.makedirs(args.out_dir, exist_ok=True)
shutil.copy(__file__, args.out_dir)
with open(os.path.join(args.out_dir, "args.json"), "w") as file:
    json.dump({**vars(args), "started": time.time()}, file)

def main_worker(trial):
    args.fold = trial.fold
    for name, value in trial.params.items():
        setattr(args, name, value)
    is_new = not os.path.exists("results.csv")
    with open("results.csv", "a", newline="") as file:
        csv.writer(file).writerows([["fold", "lr"]] * is_new + [[args.fold, args.lr]])
    return {"loss": args.lr * sum(trial.val)}

if __name__ == "__main__":
    run = run_folds(main_worker, range(6), cv=2, params={"lr": [0.1, 0.2]}, n_jobs=2, out="run")
    run.summary().to_csv(os.path.join(args.out_dir, "summary.csv"))
    print(args)
"""

SCIKIT_LEARN = """
from pathlib import Path
import joblib, numpy as np
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from foldrunner import run_folds

def main():
    X, y = np.arange(24.0).reshape(12, 2), np.arange(12.0)
    pipeline = make_pipeline(StandardScaler(), Ridge(), memory="steps_cache")

    def fit(trial):
        model = clone(pipeline).set_params(**trial.params).fit(X[trial.train_indices], y[trial.train_indices])
        joblib.dump(model, trial.dir / "model.joblib")
        return model.score(X[trial.val_indices], y[trial.val_indices])

    run = run_folds(fit, X, cv=2, params={"ridge__alpha": [1, 9]}, maximize="score", out="run")
    joblib.dump(pipeline.set_params(**run.best().params).fit(X, y), Path("model.joblib"))

if __name__ == "__main__":
    main()
"""

DATABASE = """
import json, sqlite3, tempfile, zipfile
from pathlib import Path
from foldrunner import run_folds

DB, RESULTS = "experiments.db", Path("results")

def experiment(trial):
    with tempfile.TemporaryDirectory() as scratch:
        with zipfile.ZipFile(Path(scratch, "cases.zip"), "w") as archive:
            archive.writestr("cases.json", json.dumps(trial.train))
        zipfile.ZipFile(Path(scratch, "cases.zip")).extractall(scratch)
        score = sum(json.loads(next(Path(scratch).glob("*.json")).read_text()))
    with sqlite3.connect(DB) as database:
        database.execute("create table if not exists scores (fold, score)")
        database.execute("insert into scores values (?, ?)", (trial.fold, score))
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"run_{len(list(RESULTS.iterdir()))}.json").write_text(json.dumps(score))
    return score

if __name__ == "__main__":
    run_folds(experiment, list(range(6)), cv=3, out="run")
    print(sqlite3.connect(DB).execute("select avg(score) from scores").fetchone(), list(RESULTS.glob("*")))
"""

SHELL = """
from pathlib import Path
import sys
from foldrunner import Command, run_folds

if __name__ == "__main__":
    Path("fit.py").write_text("import sys\\nprint('Dice:', len(open(sys.argv[1]).read()), file=open(sys.argv[2], 'w'))")
    Path("job.sh").write_text('T=$(mktemp); mkdir -p logs; "$1" fit.py "$2" "$T"; tee logs/$3.log < "$T"; rm "$T"')
    job = Command(["bash", "job.sh", sys.executable, "{val}", "{fold}"], metrics={"dice": r"Dice: (\\d+)"})
    run_folds(job, "input/train.csv", cv=2, n_jobs=2, out="run")
"""

OWN_CHECKPOINTS = """
import glob, os
import torch
from foldrunner import run_folds

torch.save(torch.ones(1, 1), "init.pt")
criterion = torch.nn.MSELoss()
data = torch.arange(8.0)[:, None]

class Experiment:
    def __init__(self, root):
        self.root, self.history = root, []

    def __call__(self, trial):
        folder = os.path.join(self.root, f"fold_{trial.fold}")
        os.makedirs(folder, exist_ok=True)
        saved = sorted(glob.glob(folder + "/epoch*.pt"))
        weight = torch.load(saved[-1] if saved else "init.pt")
        for epoch in range(len(saved), 3):
            self.history.append(criterion(data[trial.train_indices] @ weight, data[trial.train_indices] * 2).item())
            weight = weight + 0.1
            torch.save(weight, folder + "/tmp.pt")
            os.replace(folder + "/tmp.pt", f"{folder}/epoch{epoch}.pt")
            for old in sorted(glob.glob(folder + "/epoch*.pt"))[:-2]:
                os.remove(old)
        return self.history[-1]

if __name__ == "__main__":
    experiment = Experiment("checkpoints")
    run_folds(experiment, data, cv=2, start_method="forkserver", out="run")
    print(experiment.root, criterion(data, data))
"""

PACKAGE = """
import dataclasses, functools, logging, multiprocessing, pathlib, random
import yaml
from foldrunner import run_folds

log = logging.getLogger(__name__)
rng = random.Random(0)

@dataclasses.dataclass
class Settings:
    images: pathlib.Path
    scale: float = 1.0

@functools.cache
def read(path):
    return float(path.read_text())

def validate(settings, trial):
    paths = sorted(settings.images.iterdir())
    settings = dataclasses.replace(settings, **trial.params)
    with multiprocessing.Pool(2) as pool:
        values = pool.map(read, [paths[index] for index in trial.val_indices])
    pathlib.Path("used.yaml").write_text(yaml.safe_dump({"images": str(settings.images)}))
    (trial.dir / "params.yaml").write_text(yaml.safe_dump(trial.params))
    return {"mean": settings.scale * sum(values) + rng.random()}

if __name__ == "__main__":
    settings = Settings(pathlib.Path("input/images"))
    run_folds(functools.partial(validate, settings), range(8), cv=2, params={"scale": [1, 2]}, out="run")
    log.info("%s %s %s", settings, rng.random(), read(settings.images / "0.npy"))
"""

PROGRAMS = {"kaggle": KAGGLE, "arguments": ARGUMENTS, "database": DATABASE, "shell": SHELL, "package": PACKAGE}
HEAVY = {"scikit-learn": SCIKIT_LEARN, "own checkpoints": OWN_CHECKPOINTS}


@pytest.mark.parametrize(
    "name", [*PROGRAMS, *(pytest.param(name, marks=[pytest.mark.slow, pytest.mark.torch]) for name in HEAVY)]
)
def test_it_runs_twice_without_a_word(project, name):
    project.write("input/train.csv", "id,label\n" + "".join(f"{case},{case % 2}\n" for case in range(8)))
    for case in range(8):
        project.write(f"input/images/{case}.npy", str(case))
    project.write("study.py", (PROGRAMS | HEAVY)[name])
    for _ in range(2):
        assert "Warning" not in project.python("study.py").err
        assert set(project.column("status")) == {"done"} and set(project.column("attempts")) == {1}
