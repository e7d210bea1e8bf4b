"""scikit-learn splitters that give the folds of other tools, so that scores can be set beside theirs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foldrunner.core.options.checks import public_init, whole_number
from foldrunner.data.cases import Cases, Indices
from foldrunner.data.split_file import case_ids
from foldrunner.errors import DataError

__all__ = ["MonaiKFold", "NnUNetKFold"]


@dataclass(frozen=True)
class _KFold:
    n_splits: int
    seed: int

    def __post_init__(self) -> None:
        whole_number(self.n_splits, "n_splits", least=2)
        whole_number(self.seed, "seed", least=0)

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return self.n_splits

    def _cases(self, data: Any) -> Cases:
        cases = Cases(data)
        if cases.count < self.n_splits:
            raise DataError(f"{self.n_splits} folds need as many cases, but there are {cases.count}. Use fewer folds.")
        return cases


@public_init
@dataclass(frozen=True)
class MonaiKFold(_KFold):
    """The folds of `monai.apps.CrossValidation(nfolds=n_splits, seed=seed)`, with the cases in the same order.

    Example:
        >>> run_folds(train, [{"image": f"{n}.nii.gz"} for n in range(10)], cv=MonaiKFold(5, seed=12345))
    """

    n_splits: int = 5
    seed: int = 0

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Indices, Indices]]:
        shuffled = np.random.RandomState(self.seed).permutation(self._cases(X).count)
        folds = [shuffled[start :: self.n_splits] for start in range(self.n_splits)]
        for number, val in enumerate(folds):
            yield np.concatenate(folds[:number] + folds[number + 1 :]), val


@public_init
@dataclass(frozen=True)
class NnUNetKFold(_KFold):
    """The folds that nnU-Net writes to `splits_final.json`. They follow from the ids, not from the order of cases.

    Args:
        ids: nnU-Net's id of each case. Default: the name of its label or image file, or a column of ids.

    Example:
        >>> run_folds(train, "nnUNet_raw/Dataset007_Neck/dataset.json", cv=NnUNetKFold())
    """

    n_splits: int = 5
    seed: int = 12345
    ids: Sequence[str] | None = None

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Indices, Indices]]:
        from sklearn.model_selection import KFold

        cases = self._cases(X)
        ids = case_ids(cases) if self.ids is None else [str(name) for name in self.ids]
        if not len(ids) == len(set(ids)) == cases.count:
            raise DataError(f"ids must name each of the {cases.count} cases once, but has {len(set(ids))} names.")
        by_id = np.argsort(ids)
        for train, val in KFold(self.n_splits, shuffle=True, random_state=self.seed).split(by_id):
            yield by_id[train], by_id[val]
