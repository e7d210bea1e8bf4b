"""Tables of learning curves, by config, fold and step, on which pruners are replayed without training."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from sklearn import datasets
from sklearn.model_selection import StratifiedKFold
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import scale

CONFIGS, FOLDS, STEPS, CASES, POOL = 30, 5, 20, 100, 60


@dataclass(frozen=True)
class Table:
    curves: np.ndarray  # a trial's score is its last value
    lower_is_better: bool = False

    @property
    def means(self) -> np.ndarray:
        """Turned so that higher is better."""
        means = self.curves[..., -1].mean(axis=1)
        return -means if self.lower_is_better else means


def _finals(random: np.random.Generator, merit: np.ndarray) -> np.ndarray:
    cases = 0.7 + merit[:, None] + random.normal(0, 0.10, CASES) + random.normal(0, 0.08, (CONFIGS, CASES))
    return cases.reshape(CONFIGS, FOLDS, -1).mean(axis=2) + random.normal(0, 0.01, (CONFIGS, FOLDS))


def _curves(random: np.random.Generator, finals: np.ndarray, pace: np.ndarray | None = None, noise=0.005) -> np.ndarray:
    if pace is None:
        pace = random.lognormal(1, 0.4, CONFIGS)
    rise = 1 - np.exp(-np.arange(1, STEPS + 1) / pace[:, None])
    curves = finals[..., None] * (rise / rise[:, -1:])[:, None, :]
    curves[..., :-1] += random.normal(0, noise, (CONFIGS, FOLDS, STEPS - 1))
    return curves


def plain(random: np.random.Generator) -> Table:
    return Table(_curves(random, _finals(random, random.normal(0, 0.03, CONFIGS))))


def slow_starters_win(random: np.random.Generator) -> Table:
    merit = random.normal(0, 0.03, CONFIGS)
    return Table(_curves(random, _finals(random, merit), pace=np.exp(1 + 0.4 * merit / 0.03)))


def all_equal(random: np.random.Generator) -> Table:
    return Table(_curves(random, _finals(random, np.zeros(CONFIGS))))


def diverging(random: np.random.Generator) -> Table:
    """A fifth of the configs collapse at some step on half of their folds, some to NaN."""
    curves = plain(random).curves
    for config in random.choice(CONFIGS, CONFIGS // 5, replace=False):
        for fold in np.flatnonzero(random.random(FOLDS) < 0.5):
            curves[config, fold, random.integers(STEPS) :] = random.choice([0.0, 0.1, np.nan])
    return Table(curves)


def loss(random: np.random.Generator) -> Table:
    return Table(-np.log(np.clip(plain(random).curves, 0.01, None)), lower_is_better=True)


def ceiling(random: np.random.Generator) -> Table:
    """Accuracies on 20 cases, of which many are 1."""
    finals = _finals(random, random.normal(0.27, 0.03, CONFIGS))
    return Table(np.minimum(1, np.round(_curves(random, finals) * 20) / 20))


def noisy_steps(random: np.random.Generator) -> Table:
    return Table(_curves(random, _finals(random, random.normal(0, 0.03, CONFIGS)), noise=0.03))


SIMULATED = [plain, slow_starters_win, all_equal, diverging, loss, ceiling, noisy_steps]


def trained(dataset: str) -> Callable[[np.random.Generator], Table]:
    """Real curves: small networks on a dataset that ships with scikit-learn. A table draws its configs from a pool."""

    def table(random: np.random.Generator) -> Table:
        return Table(_pool_of_curves(dataset)[random.permutation(POOL)[:CONFIGS]][:, random.permutation(FOLDS)])

    return table


@functools.cache
def _pool_of_curves(dataset: str) -> np.ndarray:
    features, classes = getattr(datasets, f"load_{dataset}")(return_X_y=True)
    features, classes = scale(features[:900]), classes[:900]
    splits = list(StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(features, classes))
    random, curves = np.random.default_rng(0), np.zeros((POOL, FOLDS, STEPS))
    for config in range(POOL):
        settings = {
            "hidden_layer_sizes": int(random.choice([8, 16, 32, 64])),
            "learning_rate_init": 10 ** random.uniform(-4, -0.5),
            "alpha": 10 ** random.uniform(-5, 0.5),
            "batch_size": int(random.choice([32, 64, 128])),
        }
        for fold, (train, val) in enumerate(splits):
            network = MLPClassifier(**settings, random_state=np.random.RandomState(fold))
            for step in range(STEPS):
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    network.partial_fit(features[train], classes[train], classes=np.unique(classes))
                curves[config, fold, step] = np.mean(network.predict(features[val]) == classes[val])
    return curves
