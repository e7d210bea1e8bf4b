"""Out-of-fold predictions, gathered from the done trials, and how well they cover the cases.

A score over predictions that miss or repeat cases would mislead, so each gap is named.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from foldrunner.errors import FoldrunnerError, listing
from foldrunner.results.tables import Table
from foldrunner.results.view import RunView
from foldrunner.store.predictions import RawArray, read_predictions
from foldrunner.store.states import TrialState

_EXAMPLES = 3


def _make_array(raw: RawArray) -> Any:
    dtype = np.dtype(raw.dtype)
    if dtype.kind not in "biufc":
        raise ValueError(f"{raw.dtype!r} is not a type of number")
    return np.frombuffer(raw.data, dtype).reshape(raw.shape).copy()


def predictions_table(view: RunView) -> tuple[Table, list[str]]:
    """With a sentence for each config and repeat that does not predict every case exactly once."""
    rows: list[dict[str, Any]] = []
    gaps = []
    count = view.manifest.data.count if view.manifest.data else 0
    for config, states in view.by_config.items():
        repeats: dict[int, list[TrialState]] = defaultdict(list)
        for state in states:
            repeats[state.trial.split.repeat].append(state)
        for repeat in sorted(repeats):
            found, absent = [], []
            for state in repeats[repeat]:
                fold, done = state.trial.split.fold, state.status == "done"
                saved = read_predictions(state.folder, _make_array) if done else None
                if saved is None:
                    absent.append(f"fold {fold}: {'saved none' if done else state.status}")
                for index, value in saved or ():
                    found.append(
                        {"config": config, "repeat": repeat, "fold": fold, "index": index, "prediction": value}
                    )
            rows += sorted(found, key=lambda row: row["index"])
            times = Counter(row["index"] for row in found)
            gaps += [f"{config}, repeat {repeat}: {gap}" for gap in _gaps(times, count, absent)]
    if not rows:
        raise FoldrunnerError("No done trial has saved predictions. Call trial.save_predictions(values) in the task.")
    return Table(["config", "repeat", "fold", "index", "prediction"], rows), gaps


def _gaps(times: Counter[int], count: int, absent: list[str]) -> Iterator[str]:
    missing = [index for index in range(count) if index not in times]
    if missing:
        cause = listing(absent, _EXAMPLES) or "no split validates them"
        yield f"{len(missing):,} of {count:,} cases have none ({cause}): {listing(missing, _EXAMPLES)}"
    repeated = sorted(index for index, seen in times.items() if seen > 1)
    if repeated:
        yield f"{len(repeated):,} of {count:,} cases have several, as splits overlap: {listing(repeated, _EXAMPLES)}"
