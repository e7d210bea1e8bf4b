"""What pruning saves and costs, beside Optuna's pruners on the same curves. Exits with 1 if a target is missed.

Optuna has had its Wilcoxon pruner since 3.6. With an older one, that row is left out.
"""

from __future__ import annotations

import argparse
import functools
import sys
import warnings

import landscapes
import numpy as np
import optuna
from replay import with_foldrunner, with_optuna

# By landscape and pruner: the most work, the fewest same winners, and the most regret.
_REAL = {"prune=True": (0.35, 0, 0.005)}
TARGETS = {
    "plain": {'prune="folds"': (0.50, 0.97, np.inf), "prune=True": (0.30, 0.75, 0.003)},
    "networks on digits": _REAL,
    "networks on breast_cancer": _REAL,
}


def pruners(with_peers: bool) -> dict:
    ours = {
        'prune="folds"': functools.partial(with_foldrunner, by_folds=True, by_steps=False),
        "prune=True": functools.partial(with_foldrunner, by_folds=True, by_steps=True),
    }
    if not with_peers:
        return ours
    kinds = optuna.pruners
    peers = {
        "Optuna, median on folds": lambda table: with_optuna(table, kinds.MedianPruner(), by_steps=False),
        "Optuna, median on steps": lambda table: with_optuna(table, kinds.MedianPruner(), by_steps=True),
        "Optuna, halving on steps": lambda table: with_optuna(table, kinds.SuccessiveHalvingPruner(), by_steps=True),
    }
    if hasattr(kinds, "WilcoxonPruner"):
        peers["Optuna, Wilcoxon"] = lambda table: with_optuna(table, kinds.WilcoxonPruner(), by_steps=False)
    return ours | peers


def measure(tables: list[landscapes.Table], pruner) -> tuple[float, float, float]:
    """The share of the grid's work, how often the winner is as good as the grid's, and the mean regret."""
    shares, regrets = [], []
    for table in tables:
        winner, work = pruner(table)
        shares.append(work / table.curves.size)
        regrets.append(np.nanmax(table.means) - table.means[winner])
    return np.mean(shares), np.mean(np.array(regrets) < 1e-12), np.mean(regrets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--only", help="a part of a landscape's name")
    given = parser.parse_args()
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    print(f"Optuna {optuna.__version__}\n\n| curves | pruner | work | same winner | regret |\n|---|---|---|---|---|")
    missed = []
    makers = {make.__name__: make for make in landscapes.SIMULATED}
    makers |= {f"networks on {name}": landscapes.trained(name) for name in ("digits", "breast_cancer")}
    for name, make in makers.items():
        if given.only and given.only not in name:
            continue
        tables = [make(np.random.default_rng(given.first_seed + seed)) for seed in range(given.seeds)]
        for label, pruner in pruners(not given.no_peers).items():
            work, same, regret = measure(tables, pruner)
            print(f"| {name.replace('_', ' ')} | {label} | {work:.0%} | {same:.0%} | {regret:.4f} |", flush=True)
            most_work, fewest_same, most_regret = TARGETS.get(name, {}).get(label, (np.inf, 0, np.inf))
            if work > most_work or same < fewest_same or regret > most_regret:
                missed.append(f"{label} on {name}")
    if missed:
        sys.exit(f"Missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
