"""The recipe for segmentation: `per="config"` and `load_ensemble`, down to a Dice per case."""

import numpy as np
import pytest

from foldrunner import run_folds

THRESHOLDS = (0.1, 0.2, 0.9)


def build(params):
    import torch  # late, so that collecting the tests stays quick

    return torch.nn.Conv3d(1, 1, 1)


def train(trial):
    """Each fold's network is sure of the voxels above its own threshold."""
    import torch

    assert trial.train
    network, threshold = build(trial.params), THRESHOLDS[trial.fold]
    network.load_state_dict({"weight": torch.full((1,) * 5, 1e6), "bias": torch.tensor([-1e6 * threshold])})
    torch.save(network.state_dict(), trial.dir / "model.pt")
    return threshold


def segment(trial):
    import torch
    from monai.inferers import sliding_window_inference
    from monai.metrics import compute_dice

    from foldrunner.integrations.monai import load_ensemble

    ensemble, scores = load_ensemble(trial, build).to(trial.device), []
    for case in trial.val:
        image, label = torch.tensor(case["image"])[None], torch.tensor(case["label"])[None]
        with torch.no_grad():
            mask = sliding_window_inference(image, (4, 4, 4), 2, ensemble) > 0.5
        scores.append({"dice": compute_dice(mask, label).item()})
    trial.save_predictions(scores)


def volumes(count, seed):
    images = np.random.default_rng(seed).random((count, 1, 6, 6, 6), np.float32)
    return [{"image": image, "label": image > 0.3} for image in images]


def dice(case, threshold):
    mask = case["image"] > threshold
    return 2 * (mask & case["label"]).sum() / (mask.sum() + case["label"].sum())


def test_each_case_gets_the_dice_of_the_ensemble_and_not_the_mean_of_its_folds():
    sets = {"Oslo": volumes(3, seed=1), "Lyon": volumes(2, seed=2)}
    run = run_folds(train, volumes(3, seed=0), cv=3, out="run", start_method="forkserver")
    run.test(segment, sets, per="config")
    predictions, scores = run.predictions(), run.pooled_score("dice").set_index("test")["value"]
    for name, cases in sets.items():
        expected = [dice(case, 0.2) for case in cases]  # where two of three agree
        assert predictions.query("test == @name")["prediction.dice"].tolist() == pytest.approx(expected)
        assert scores[name] == pytest.approx(np.mean(expected))
        assert scores[name] > np.mean([dice(case, one) for case in cases for one in THRESHOLDS]) + 0.1
