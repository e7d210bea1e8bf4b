"""Compares every pair of configs on the splits that both have done, since pairing takes out how hard a split is."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foldrunner.core.store.states import TrialState
from foldrunner.results.statistics import holm, overlap, paired_test
from foldrunner.results.tables import Table
from foldrunner.results.view import RunView

COLUMNS = ("a", "b", "n", "difference", "t", "p", "p_holm", "a_params", "b_params")


@dataclass(frozen=True)
class Contender:
    config: str
    label: str
    folds: int
    scored: dict[tuple[int, int], TrialState]  # by repeat and fold
    run: str | None  # where several are compared


def comparison_table(view: RunView, metric: str) -> Table:
    return Table(list(COLUMNS), paired_rows(contenders(view, metric), metric))


def contenders(view: RunView, metric: str, run: str | None = None) -> list[Contender]:
    view.require_metric(metric)
    found = []
    for config in view.configs:
        if config.id in view.pruned:  # its splits were chosen by their outcome
            continue
        scored = {(state.trial.split.repeat, state.trial.split.fold): state for state in view.having(config.id, metric)}
        found.append(Contender(config.id, view.labels.config(config), view.folds[config.id], scored, run))
    return found


def paired_rows(everyone: Sequence[Contender], metric: str) -> list[dict[str, Any]]:
    pairs = list(itertools.combinations(everyone, 2))
    tests = []
    for a, b in pairs:
        both = [(state, b.scored[split]) for split, state in a.scored.items() if split in b.scored]
        differences = [first.result.metrics[metric] - second.result.metrics[metric] for first, second in both]
        splits = [state.trial.split for pair in both for state in pair]
        # If the two differ in their number of folds, the smaller one gives the wider correction.
        tests.append(paired_test(differences, overlap(splits, min(a.folds, b.folds))))
    adjusted = holm(np.array([test.p for test in tests])).tolist()
    rows = []
    for (a, b), test, p_holm in zip(pairs, tests, adjusted, strict=True):
        row = {"a": a.config, "b": b.config, **vars(test), "p_holm": p_holm, "a_params": a.label, "b_params": b.label}
        if a.run is not None:
            row |= {"a_run": a.run, "b_run": b.run}
        rows.append(row)
    return rows
