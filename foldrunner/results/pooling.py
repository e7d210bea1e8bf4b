"""Scores each config on all its out-of-fold predictions at once, and corrects the best score for its optimism.

A mean over five folds rests on five numbers. A pooled score rests on every case, or on every patient. Configs share
their splits, so their predictions line up in rows: one per case and repeat.
"""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foldrunner.core.options.safe_text import printable
from foldrunner.core.store.case_table import read_case_table
from foldrunner.errors import ArgumentError, FoldrunnerError, listing, suggest, warn
from foldrunner.results import bootstrap
from foldrunner.results.bootstrap import Bootstrapped, Function, Integers, corrected_best, intervals
from foldrunner.results.out_of_fold import (
    MOST_ARRAY_BYTES,
    NONE_SAVED,
    Repeat,
    as_array,
    case_name,
    in_order,
    named_numbers,
    numbers_under,
    per_case,
    read_repeats,
)
from foldrunner.results.tables import Table, param_columns
from foldrunner.results.view import RunView

_EXAMPLES = 3
_COLUMNS = ("value", "ci_low", "ci_high", "n", "n_groups", "dropped_draws")


class Pool:
    """The out-of-fold predictions of a run's complete configs, ready to be scored on any part of the cases.

    Args:
        metric: A key of per-case numbers, or a function of the `target` and the predictions.
        only: The configs to read, in place of all.

    Attributes:
        configs: The complete configs, in the order of the scorers' columns.
        caveats: What the caller is to be warned of.
    """

    def __init__(
        self, view: RunView, metric: str | Function, target: Any = None, only: Sequence[str] | None = None
    ) -> None:
        _check_metric(metric, target)
        if view.manifest.data is None:
            raise FoldrunnerError("This run has no data, so it has no cases to pool. See summary() for its folds.")
        self.table = read_case_table(view.folder)
        self.configs: list[str] = []
        self.caveats: list[str] = []
        self.indices = self._repeats = np.zeros(0, np.int64)
        self._view, self._metric, self._count = view, metric, view.manifest.data.count
        self._values: list[NDArray[Any]] = []
        self._groups = np.arange(self._count) if self.table.groups is None else np.array(self.table.groups)
        self.knows_groups = not (self.table.why_absent and _had_groups(view))
        targets = None if target is None else self.values_of(target, "target")
        self._read(list(view.by_config) if only is None else only)
        if targets is not None and self.configs:
            self._truth = self._checked_truth(targets)
            self._try_the_function()
        if not self.knows_groups:
            self.caveats.append(f"There is no interval, as it has to draw whole groups. {self.table.why_absent}")

    def _read(self, configs: Sequence[str]) -> None:
        """Adds each config that has predictions from every split, and notes why the others have none."""
        view, metric = self._view, self._metric
        lacking, has_any = [], False
        for config in configs:
            states = view.by_config[config]
            if len(view.done.get(config, ())) < len(view.splits):
                if len(states) < len(view.splits):
                    lacking.append(f"{view.names[config]}: it ran on fewer folds than the others")
                elif any(state.status != "done" and view.manifest.is_left_for_later(state.trial) for state in states):
                    lacking.append(f"{view.names[config]}: only_folds has left some of its folds for later")
                continue  # whoever gave the view has warned of trials that are not done
            repeats = list(read_repeats(states, MOST_ARRAY_BYTES if isinstance(metric, str) else math.inf))
            has_any = has_any or any(repeat.values for repeat in repeats)
            absent = [reason for repeat in repeats for reason in repeat.absent]
            if absent:
                lacking.append(f"{view.names[config]}: {listing(absent, _EXAMPLES)}")
            else:
                self._add(config, repeats)
        if not has_any and not any(state.folder.predictions_file.exists() for state in view.states):
            raise FoldrunnerError(NONE_SAVED)
        if lacking:
            self.caveats.append(f"These configs have no pooled score: {listing(lacking, separator='; ')}.")
        if isinstance(metric, str):
            self._check_numbers(metric)

    def _add(self, config: str, repeats: Sequence[Repeat]) -> None:
        values = [value for repeat in repeats for value in repeat.values]
        rows = np.concatenate([repeat.number * self._count + repeat.indices for repeat in repeats])
        distinct, positions = np.unique(rows, return_inverse=True)
        if not self.configs:
            self._repeats, self.indices = np.divmod(distinct, self._count)
            self._keys = list(dict(named_numbers(values[0])))
            self._has_key = False
        elif not np.array_equal(distinct, self._repeats * self._count + self.indices):
            raise FoldrunnerError(f"{self._view.names[config]} has predictions for other cases than its splits'.")
        self.configs.append(config)
        if isinstance(self._metric, str):
            numbers = numbers_under(self._metric, values)
            self._has_key = self._has_key or numbers is not None
            if numbers is None:
                numbers = np.full(len(values), np.nan)
            # Where splits overlap, a case that was predicted twice still weighs as much as any other.
            self._values.append(np.bincount(positions, numbers) / np.bincount(positions))
        elif len(distinct) < len(rows):
            raise FoldrunnerError(
                "The splits of one repeat validate some cases several times, and a function's score cannot weigh "
                "them like the others. Save a number per case and pass its key, or see summary()."
            )
        else:
            self._values.append(as_array(values))

    def _check_numbers(self, key: str) -> None:
        if self.configs and not self._has_key:
            raise ArgumentError(
                f"The saved predictions have no number {key!r} per case. {suggest(key, self._keys)} To score labels "
                "or probabilities, pass a function and a target, as in pooled_score(roc_auc_score, target='label')."
            )
        faults = []
        for config, numbers in zip(self.configs, self._values, strict=True):
            cases = np.unique(self.indices[~np.isfinite(numbers)]).tolist()
            if cases:
                names = listing((case_name(self.table, index) for index in cases), _EXAMPLES, "; ")
                faults.append(f"{self._view.names[config]}: {names}")
        if faults:
            self.caveats.append(
                f"Some cases have no finite {key!r}, and so has no score that includes them. None is skipped, as that "
                "would reward a config for failing on a case.\n  " + listing(faults, separator="\n  ")
            )

    def _checked_truth(self, targets: list[Any]) -> NDArray[Any]:
        values = [targets[index] for index in self.indices.tolist()]
        if any(value is None for value in values):
            first = next(index for index in self.indices.tolist() if targets[index] is None)
            raise ArgumentError(f"target has no value for {case_name(self.table, first)}, which is validated.")
        return as_array(values)

    def _try_the_function(self) -> None:
        """Calls the metric on all cases, and drops the configs on which it fails.

        An error for every config is a mistake in the call. Later, an error only means that a draw is undefined.
        """
        assert callable(self._metric)
        name, rows = getattr(self._metric, "__name__", "The metric"), self._repeats == self._repeats[0]
        errors = []
        for config, predictions in zip(self.configs, self._values, strict=True):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    score = self._metric(self._truth[rows], predictions[rows])
                float(score)
            except Exception as error:
                errors.append((config, error))
        if len(errors) == len(self.configs):
            first, keys = errors[0][1], self._values[0].dtype.names
            hint = f" They are mappings, so pick a key: lambda y, p: metric(y, p[{keys[0]!r}])." if keys else ""
            raise ArgumentError(
                f"{name} gives no number for the target and the predictions: {first!r}.{hint}"
            ) from first
        for config, failure in errors:  # as when its training has diverged, and it predicts NaN
            self.caveats.append(f"{self._view.names[config]} has no pooled score: {name} raised {failure!r}.")
            del self._values[self.configs.index(config)]
            self.configs.remove(config)

    def values_of(self, given: Any, argument: str) -> list[Any]:
        return per_case(given, argument, self.table, self._count)

    def warn_of_caveats(self) -> None:
        for caveat in self.caveats:
            warn(printable(caveat))

    def numbers(self, config: str) -> tuple[Integers, NDArray[np.float64]]:
        """Returns the validated cases, and each case's number as a mean over the repeats."""
        cases, positions = np.unique(self.indices, return_inverse=True)
        return cases, np.bincount(positions, self._values[self.configs.index(config)]) / np.bincount(positions)

    def parts(self, levels: Sequence[Any]) -> Iterator[tuple[Any, Integers]]:
        """Yields each level that validated cases have, with its rows. `levels` has one per case."""
        rows: dict[Any, list[int]] = {}
        for row, index in enumerate(self.indices.tolist()):
            level = levels[index]
            rows.setdefault(tuple(level) if isinstance(level, list) else level, []).append(row)
        for level in in_order(rows):
            yield level, np.array(rows[level])

    def scorer(self, rows: Integers | slice = slice(None)) -> bootstrap.Scorer:
        """Makes the quickest scorer that fits the metric, for these rows."""
        units, repeats = self._groups[self.indices[rows]], self._repeats[rows]
        values = [one[rows] for one in self._values]
        if isinstance(self._metric, str):
            return bootstrap.MeanScorer(units, repeats, values)
        truth = self._truth[rows]
        # The two commonest metrics need no call for each draw, which makes them a hundred times quicker.
        is_flat = all(one.ndim == 1 and one.dtype.kind in "biufU" for one in (truth, *values))
        if is_flat and _is_of_sklearn(self._metric, "accuracy_score"):
            return bootstrap.MeanScorer(units, repeats, [(one == truth).astype(float) for one in values])
        if is_flat and _is_of_sklearn(self._metric, "roc_auc_score"):
            classes = np.unique(self._truth)
            if len(classes) == 2:
                return bootstrap.AucScorer(units, repeats, truth == classes[1], values)
        return bootstrap.FunctionScorer(units, repeats, self._metric, truth, values)


def _check_metric(metric: object, target: object) -> None:
    if isinstance(metric, str):
        if target is not None:
            raise ArgumentError(
                f"{metric!r} names numbers that the trials saved per case, which need no target. "
                "To score predictions against one, pass a function, such as sklearn.metrics.roc_auc_score."
            )
    elif not callable(metric):
        raise ArgumentError(f"metric must be a key of per-case numbers or a function (y_true, y_pred), not {metric!r}.")
    elif target is None:
        raise ArgumentError("A function needs the truth as target: a column's name, or a value per case.")


def _had_groups(view: RunView) -> bool:
    return any(row.get("val_groups") is not None for row in view.manifest.audit.get("balance", ()))


def _is_of_sklearn(function: object, name: str) -> bool:
    return function is getattr(sys.modules.get("sklearn.metrics"), name, None)


@dataclass(frozen=True)
class ScoreOfBest:
    """The best config. `naive` is its pooled score, and `value` what to expect of a config chosen that way."""

    config: str
    params: dict[str, Any]
    naive: float
    value: float
    ci_low: float
    ci_high: float


def _by_column(by: Any) -> str:
    """Names the table's column for `by`, without clashing with the other columns."""
    name = by if isinstance(by, str) else getattr(by, "name", None)
    if not isinstance(name, str):
        return "by"
    return f"case.{name}" if name in ("config", *_COLUMNS) or name.startswith("params.") else name


def pooled_table(view: RunView, pool: Pool, by: Any = None, *, with_intervals: bool = True) -> Table:
    """Builds a row per config and level of `by`. A score that is undefined adds to the pool's caveats."""
    parts: list[tuple[Any, Integers]] = [(None, np.arange(len(pool.indices)))]
    by_columns = []
    if by is not None:
        parts = list(pool.parts(pool.values_of(by, "by"))) or parts
        by_columns = [_by_column(by)]
    scored = [(level, _score_part(view, pool, rows, with_intervals)) for level, rows in parts]
    rows = []
    for config in view.configs:
        for level, scores in scored:
            figures = scores.get(config.id) or {**vars(Bootstrapped()), "n": 0, "n_groups": math.nan}
            levels = dict.fromkeys(by_columns, level)
            rows.append({"config": config.id, **levels, **figures, **param_columns(view.params(config))})
    undefined = [level for level, scores in scored if any(math.isnan(one["value"]) for one in scores.values())]
    if undefined and not pool.caveats:
        where = f" where {by_columns[0]} is {listing(map(repr, undefined))}" if by_columns else ""
        pool.caveats.append(f"The metric is undefined{where}, as an AUC is on cases of one class.")
    return Table(["config", *by_columns, *_COLUMNS, *(f"params.{name}" for name in view.param_names)], rows)


def _score_part(view: RunView, pool: Pool, rows: Integers, with_intervals: bool) -> dict[str, dict[str, Any]]:
    """Scores every config of the pool on some of the rows."""
    if not pool.configs:
        return {}
    scorer = pool.scorer(rows)
    if pool.knows_groups and with_intervals:
        scores = intervals(scorer, view.manifest.seed)
    else:
        scores = [Bootstrapped(value) for value in scorer.plain_scores().tolist()]
    sizes = {
        "n": len(np.unique(pool.indices[rows])),
        "n_groups": math.nan if pool.table.groups is None else scorer.unit_count,
    }
    return {config: vars(score) | sizes for config, score in zip(pool.configs, scores, strict=True)}


def score_of_best(view: RunView, pool: Pool, mode: str) -> ScoreOfBest:
    if not pool.knows_groups:
        raise FoldrunnerError(f"The correction has to draw whole groups. {pool.table.why_absent}")
    scorer, sign = pool.scorer(), 1 if mode == "max" else -1
    naive = scorer.plain_scores().tolist() if pool.configs else []
    competing = [position for position, value in enumerate(naive) if math.isfinite(value)]
    if not competing:
        raise FoldrunnerError(" ".join(["No config has a pooled score from every split.", *pool.caveats]))
    best = max(competing, key=lambda position: sign * naive[position])
    if len(competing) == 1:  # nothing was chosen
        corrected = intervals(scorer, view.manifest.seed)[best]
    else:
        corrected = corrected_best(scorer, competing, sign, view.manifest.seed)
    config = next(config for config in view.configs if config.id == pool.configs[best])
    return ScoreOfBest(
        config.id, view.params(config), naive[best], corrected.value, corrected.ci_low, corrected.ci_high
    )
