"""From a CSV to a paper: 3 models, 5 folds, 3 repeats, 2 external hospitals and a paired test against a baseline.

    python tutorials/paper.py

The cohorts are generated. Run it again, and nothing is trained or predicted anew.
"""

from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from foldrunner import Trial, run_folds

NAMES = {"clinical": "Clinical", "linear": "Linear", "forest": "Forest"}
CLINICAL, IMAGING = ["age", "smoker"], ["size", "density"]


def write_cohort(name: str, patients: int, noise: float) -> Path:
    """Two scans of each patient's nodule, measured with this hospital's noise. Your own CSV goes in its place."""
    random, rows = np.random.default_rng(patients), []
    for patient in range(patients):
        age, size, density = random.normal(size=3)
        smoker = random.integers(2)
        label = int(0.7 * age + smoker + 1.5 * size + 1.5 * density**2 - 2 > random.logistic())
        for _ in range(2):
            measured = {"size": random.normal(size, noise), "density": random.normal(density, noise)}
            rows.append({"patient": f"{name}-{patient}", "age": age, "smoker": smoker, **measured, "label": label})
    path = Path("runs/cohorts", f"{name}.csv")
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows).round(3).to_csv(path, index=False)
    return path


def features(trial: Trial, cases: list[dict]) -> pd.DataFrame:
    return pd.DataFrame(cases)[CLINICAL if trial.params["model"] == "clinical" else CLINICAL + IMAGING]


def train(trial: Trial) -> dict[str, float]:
    is_forest = trial.params["model"] == "forest"
    model = RandomForestClassifier(30, min_samples_leaf=5) if is_forest else LogisticRegression()
    model.fit(features(trial, trial.train), [case["label"] for case in trial.train])
    joblib.dump(model, trial.dir / "model.joblib")
    risks = model.predict_proba(features(trial, trial.val))[:, 1]
    trial.save_predictions(risks)
    return {"auc": roc_auc_score([case["label"] for case in trial.val], risks)}


def predict(trial: Trial) -> None:
    model = joblib.load(trial.dir / "model.joblib")
    trial.save_predictions(model.predict_proba(features(trial, trial.val))[:, 1])


if __name__ == "__main__":
    cohort = write_cohort("cohort", 300, noise=0.2)
    hospitals = {"Oslo": write_cohort("oslo", 150, noise=0.3), "Lyon": write_cohort("lyon", 80, noise=0.9)}
    splits = {"cv": 5, "repeats": 3, "groups": "patient", "stratify": "label"}
    quick = {"n_jobs": 2, "cpus": 1, "start_method": "forkserver"}

    run = run_folds(train, cohort, **splits, params={"model": list(NAMES)}, **quick, out="runs/study")
    run.test(predict, hospitals, **quick)
    scores = run.pooled_score(roc_auc_score, target="label", baseline={"model": "clinical"})
    table = {"scores": scores, "layout": "wide", "digits": 2, "names": NAMES | {"roc_auc_score": "AUC"}}
    run.export("runs/paper/main.tex", **table)
    print(run.export("markdown", **table))
    print(run.export("runs/paper/methods.md", layout="methods", scores=scores, names=NAMES))
    print(run.write_report("runs/paper/report.html", scores=scores))
