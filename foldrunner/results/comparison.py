"""Compares every pair of configs on the splits that both have done, since pairing takes out how hard a split is."""

from __future__ import annotations

import itertools

import numpy as np

from foldrunner.results.statistics import holm, overlap, paired_test
from foldrunner.results.tables import Table
from foldrunner.results.view import RunView
from foldrunner.store.states import TrialState

_COLUMNS = "a b n difference t p p_holm a_params b_params"


def comparison_table(view: RunView, metric: str) -> Table:
    view.require_metric(metric)
    scored = {config.id: _by_split(view.having(config.id, metric)) for config in view.configs}
    labels = {config.id: view.labels.config(config) for config in view.configs}
    pairs = list(itertools.combinations(scored, 2))
    tests = []
    for a, b in pairs:
        both = [(state, scored[b][split]) for split, state in scored[a].items() if split in scored[b]]
        differences = [first.result.metrics[metric] - second.result.metrics[metric] for first, second in both]
        splits = [state.trial.split for pair in both for state in pair]
        # If the two differ in their number of folds, the smaller one gives the wider correction.
        tests.append(paired_test(differences, overlap(splits, min(view.folds[a], view.folds[b]))))
    adjusted = holm(np.array([test.p for test in tests])).tolist()
    rows = [
        {"a": a, "b": b, **vars(test), "p_holm": p_holm, "a_params": labels[a], "b_params": labels[b]}
        for (a, b), test, p_holm in zip(pairs, tests, adjusted, strict=True)
    ]
    return Table(_COLUMNS.split(), rows)


def _by_split(states: list[TrialState]) -> dict[tuple[int, int], TrialState]:
    return {(state.trial.split.repeat, state.trial.split.fold): state for state in states}
