"""The limit on a run's trials, which refuses a mistyped grid or number of folds before it fills the memory."""

from __future__ import annotations

from foldrunner.errors import ArgumentError

MAX_TRIALS = 100_000


def limit_trials(configs: int, splits: int) -> None:
    if configs * splits > MAX_TRIALS:
        raise ArgumentError(
            f"{configs:,} configs times {splits:,} splits is over the limit of {MAX_TRIALS:,} trials. "
            "Use a smaller grid, or several runs."
        )
