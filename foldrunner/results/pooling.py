"""Lines up the predictions of all configs, out of fold or on an external set, to be scored over all cases at once.

A mean over five folds rests on five numbers. A pooled score rests on every case, or on every patient. Configs share
their splits, so their predictions line up in rows: one per case and repeat.
"""

from __future__ import annotations

import contextlib
import math
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foldrunner.core.options.matching import matching_column
from foldrunner.core.options.safe_text import printable
from foldrunner.core.store.case_table import read_case_table
from foldrunner.errors import ArgumentError, FoldrunnerError, listing, suggest, warn
from foldrunner.results import bootstrap
from foldrunner.results.bootstrap import Function, Integers
from foldrunner.results.external_sets import ExternalSet
from foldrunner.results.out_of_fold import (
    MOST_ARRAY_BYTES,
    NoneSaved,
    Repeat,
    as_array,
    case_name,
    in_order,
    named_numbers,
    numbers_under,
    per_case,
    read_repeats,
)
from foldrunner.results.view import RunView

_EXAMPLES = 3


class Pool:
    """The predictions of a run's complete configs, ready to be scored on any part of the cases.

    Args:
        metric: A key of per-case numbers, or a function of the `target` and the predictions.
        only: The configs to read, in place of all.
        external: The set whose ensembles' predictions to read, in place of those out of fold.

    Attributes:
        wanted: The configs that should have a score.
        configs: Those of them that are complete, in the order of the scorers' columns.
        caveats: What the caller is to be warned of.
    """

    def __init__(
        self,
        view: RunView,
        metric: str | Function,
        target: Any = None,
        only: Sequence[str] | None = None,
        external: ExternalSet | None = None,
    ) -> None:
        _check_metric(metric, target)
        if view.manifest.data is None:
            raise FoldrunnerError("This run has no data, so it has no cases to pool. See summary() for its folds.")
        self.table = external.table if external else read_case_table(view.folder)
        self.set_name = external.name if external else None
        self.wanted = list(view.by_config if only is None else only)
        self.configs: list[str] = []
        self.caveats: list[str] = []
        self.indices = self._repeats = np.zeros(0, np.int64)
        self._view, self._metric, self._count = view, metric, (external or view.manifest.data).count
        self._most_bytes = MOST_ARRAY_BYTES if isinstance(metric, str) else math.inf
        self._values: list[NDArray[Any]] = []
        self._groups = np.arange(self._count) if self.table.groups is None else np.array(self.table.groups)
        self.knows_groups = not (self.table.why_absent and _had_groups(view))
        targets = None if target is None else self.values_of(target, "target")
        lacking = self._read_set(external) if external else self._read_folds()
        if lacking:
            self.note(f"These configs have no pooled score: {listing(lacking, separator='; ')}.")
        if isinstance(metric, str):
            self._check_numbers(metric)
        if targets is not None and self.configs:
            self._truth = self._checked_truth(targets)
            self._try_the_function()
        if not self.knows_groups:
            self.note(f"There is no interval, as it has to draw whole groups. {self.table.why_absent}")

    def note(self, caveat: str) -> None:
        self.caveats.append(caveat if self.set_name is None else f"In the set {self.set_name!r}: {caveat}")

    def _read_set(self, external: ExternalSet) -> list[str]:
        """Adds each config that has an ensemble, and returns why the others have none."""
        ensembles = [one for one in external.ensembles(self._most_bytes) if one.config in self.wanted]
        self.wanted = [one.config for one in ensembles]
        cases = np.arange(self._count)
        for one in ensembles:
            if not one.absent:
                self._add(one.config, [Repeat(0, cases, np.zeros_like(cases), one.values, [])])
        return [f"{self._view.names[one.config]}: {one.absent}" for one in ensembles if one.absent]

    def _read_folds(self) -> list[str]:
        """Adds each config that has predictions from every split, and returns why the others have none."""
        view = self._view
        lacking, has_any = [], False
        for config in self.wanted:
            states = view.by_config[config]
            if len(view.done.get(config, ())) < len(view.splits):
                if len(states) < len(view.splits):
                    lacking.append(f"{view.names[config]}: it ran on fewer folds than the others")
                elif any(state.status != "done" and view.manifest.is_left_for_later(state.trial) for state in states):
                    lacking.append(f"{view.names[config]}: only_folds has left some of its folds for later")
                continue  # whoever gave the view has warned of trials that are not done
            repeats = list(read_repeats(states, self._most_bytes))
            has_any = has_any or any(repeat.values for repeat in repeats)
            absent = [reason for repeat in repeats for reason in repeat.absent]
            if absent:
                lacking.append(f"{view.names[config]}: {listing(absent, _EXAMPLES)}")
            else:
                self._add(config, repeats)
        if not has_any and not any(state.folder.predictions_file.exists() for state in view.states):
            raise NoneSaved
        return lacking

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
                names = listing((case_name(self._view, self.table, index) for index in cases), _EXAMPLES, "; ")
                faults.append(f"{self._view.names[config]}: {names}")
        if faults:
            self.note(
                f"Some cases have no finite {key!r}, and so has no score that includes them. None is skipped, as that "
                "would reward a config for failing on a case.\n  " + listing(faults, separator="\n  ")
            )

    def _checked_truth(self, targets: list[Any]) -> NDArray[Any]:
        values = [targets[index] for index in self.indices.tolist()]
        if any(value is None for value in values):
            first = next(index for index in self.indices.tolist() if targets[index] is None)
            raise ArgumentError(
                f"target has no value for {case_name(self._view, self.table, first)}, which is validated."
            )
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
            self.note(f"{self._view.names[config]} has no pooled score: {name} raised {failure!r}.")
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

    def parts(self, by: Any) -> Iterator[tuple[Any, Integers]]:
        """Yields each level of `by` that predicted cases have, with its rows. A set without the column is one part."""
        is_absent = self.set_name and isinstance(by, str) and matching_column(by, self.table.columns) is None
        levels = None if by is None or is_absent else self.values_of(by, "by")
        if levels is None or not self.configs:
            yield None, np.arange(len(self.indices))
            return
        rows: dict[Any, list[int]] = {}
        for row, index in enumerate(self.indices.tolist()):
            level = levels[index]
            rows.setdefault(tuple(level) if isinstance(level, list) else level, []).append(row)
        for level in in_order(rows):
            yield level, np.array(rows[level])

    def units_differing(self, rows: Integers, config: int, other: int) -> int:
        """Counts the cases or groups among these rows for which two configs have different predictions."""
        units, a, b = self._groups[self.indices[rows]], self._values[config][rows], self._values[other][rows]
        with contextlib.suppress(TypeError, ValueError):  # predictions of differing shapes or keys differ throughout
            units = units[np.asarray(a != b).reshape(len(units), -1).any(axis=1)]
        return len(np.unique(units))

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
