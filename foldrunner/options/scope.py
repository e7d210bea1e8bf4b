"""`only_folds`: the part of a run that one call works on. Hydra and joblib name their folds themselves."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from foldrunner.errors import ArgumentError, listing
from foldrunner.options.checks import count
from foldrunner.options.declaring import OptionGroup, option
from foldrunner.options.spelling import spell


def _folds(value: object, name: str) -> list[int]:
    folds = [value]
    if isinstance(value, Iterable) and not isinstance(value, (str, bytes, Mapping)):
        folds = list(value)
    if not folds:
        raise ArgumentError(f"{spell(name)} names no fold. Leave it out to run them all.")
    return sorted({count(fold, name) for fold in folds})


@dataclass(frozen=True)
class Scope(OptionGroup):
    only_folds: list[int] | None = option(None, _folds, "Run these folds alone for now, as in 0 or 0,2.")

    def among(self, folds: Iterable[int]) -> list[int] | None:
        """`only_folds`, once it is known that the run has them."""
        known = set(folds)
        unknown = set(self.only_folds or ()) - known
        if unknown:
            raise ArgumentError(
                f"{spell('only_folds')} names fold {min(unknown)}, which the run does not have. "
                f"Its folds are {listing(map(str, sorted(known)), 10)}."
            )
        return self.only_folds
