"""Refuses a test score that the test cases have chosen.

A task that returns its best epoch on `trial.val` does so in the refit too, where `trial.val` is the test set. The
reports show it: the score is the best of several, and not the one that the training ended with.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from foldrunner.core.options.units import format_number
from foldrunner.core.store.attempts import inherited_reports
from foldrunner.core.store.records import Selection
from foldrunner.core.store.states import TrialState

Curve = list[tuple[float, float]]  # steps and values, in the order in which they were reported


def with_test_score_checked(refit: TrialState, folds: Sequence[TrialState], selection: Selection) -> TrialState:
    """Returns the refit, as an error without metrics if its score is its best step. `folds` are its config's."""
    if refit.status != "done" or not refit.trial.split.val_size:
        return refit
    signs = [selection.sign] if selection.objective else [1, -1]
    metrics = [metric for metric in refit.result.metrics if selection.objective in (None, metric)]
    for name, curve in _curves(refit).items():
        for metric, sign in itertools.product(metrics, signs):
            score = refit.result.metrics[metric]
            if _is_best_step(score, sign, name, curve, folds) and _comes_from(name, metric, sign, [refit, *folds]):
                last = next(value for _, value in reversed(curve) if value != score)
                error = (
                    f"its test score is refused, as the test cases chose it: {metric!r} is the best of {len(curve)} "
                    f"reports of {name!r}, and the training ended with {format_number(last)}. Where trial.stage is "
                    f"'refit', score trial.val once, at the end. The model and its files stay in {refit.folder.work}"
                )
                return replace(refit, result=replace(refit.result, status="error", error=error, metrics={}))
    return refit


def _curves(state: TrialState) -> dict[str, Curve]:
    curves: dict[str, Curve] = defaultdict(list)
    if state.latest:
        for reports in (inherited_reports(state.latest), state.latest.reports()):
            for report in reports:
                for name, value in report.metrics.items():
                    curves[name].append((report.step, value))
    return curves


def _comes_from(name: str, metric: str, sign: int, states: Sequence[TrialState]) -> bool:
    """Says whether a metric is taken from a curve of validation scores, as `best_dice` is from `dice`.

    Under another name, it has to follow the curve's best in every trial.
    """
    if "train" in name.lower():
        return False
    if name == metric:
        return True
    scores = [state.result.metrics.get(metric, math.nan) for state in states]
    bests = [max((sign * value for _, value in _curves(state)[name]), default=math.nan) for state in states]
    return len(set(scores)) > 1 and all(sign * score == best for score, best in zip(scores, bests, strict=True))


def _is_best_step(score: float, sign: int, name: str, curve: Curve, folds: Sequence[TrialState]) -> bool:
    if len(curve) < 2 or sign * score != max(sign * value for _, value in curve):
        return False
    if curve[-1][1] != score:
        return True
    if not _returns_to_its_best(curve, sign):
        return False
    # The last report may be of the best epoch, loaded again, or a true score that ties with an earlier one.
    if curve[-1][0] <= curve[-2][0]:
        return True
    return bool(folds) and all(_returns_to_its_best(_curves(fold)[name], sign) for fold in folds)


def _returns_to_its_best(curve: Curve, sign: int) -> bool:
    """Says whether the last report repeats the best of the others, after a worse one."""
    values = [sign * value for _, value in curve]
    return len(values) > 2 and values[-1] == max(values[:-1]) > values[-2]
