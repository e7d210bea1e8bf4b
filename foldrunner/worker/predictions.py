"""Stores a trial's out-of-fold predictions."""

from __future__ import annotations

from typing import Any

from foldrunner.store.attempts import TrialFolder


def save_predictions(folder: TrialFolder, values: Any, val_indices: list[int] | None) -> None:
    raise NotImplementedError
