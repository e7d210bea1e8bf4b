"""What a terminal calls a trial and its split.

The refit's inner splits are stored under the number after the last outer fold, so only the run's `Selection` tells
them from those of an outer fold.
"""

from __future__ import annotations

from dataclasses import replace

from foldrunner.results.labels import Labels
from foldrunner.store.records import Selection, SplitInfo, TrialRef


def trial_name(trial: TrialRef, selection: Selection) -> str:
    if _is_in_the_refits_search(trial.split, selection):
        return trial.describe().replace(trial.split.describe(), f"refit, inner fold {trial.split.inner_fold}", 1)
    return trial.describe()


def split_name(split: SplitInfo, selection: Selection, labels: Labels) -> str:
    """For a table's cell."""
    if _is_in_the_refits_search(split, selection):
        return f"refit inner {split.inner_fold}"
    return labels.split(split)


def search_name(inner: SplitInfo, selection: Selection) -> str:
    """Of the search that an inner split belongs to."""
    if _is_in_the_refits_search(inner, selection):
        return "the refit's search"
    return f"outer {replace(inner, inner_fold=None).describe()}"


def _is_in_the_refits_search(split: SplitInfo, selection: Selection) -> bool:
    return split.stage == "inner" and selection.refit is not None and split.race == selection.refit.race
