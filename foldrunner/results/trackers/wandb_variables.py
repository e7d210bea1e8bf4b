"""The variables that give a trial's own `wandb.init()` a run of its own, grouped by config and resumed across attempts.

Without them, every attempt would start a run with a random name. W&B reads them once, at its first set-up.
"""

from __future__ import annotations

from collections.abc import Sequence

from foldrunner.core.options.safe_text import printable, storable
from foldrunner.core.store.attempts import AttemptFolder
from foldrunner.core.store.folder import RunFolder
from foldrunner.core.store.records import TrialRef
from foldrunner.core.store.tracking import tracking_id, training_number

_LONGEST_LABEL = 90  # with the ids, under the 128 characters of a group or a name


def wandb_variables(track: Sequence[str], trial: TrialRef, attempt: AttemptFolder) -> dict[str, str]:
    if "wandb" not in track or trial.is_prepare:
        return {}
    run = tracking_id(RunFolder(attempt.run_path))
    label = " ".join(printable(storable(trial.config.describe() or "default")).split())[:_LONGEST_LABEL]
    return {
        "WANDB_RUN_ID": f"{run}-{trial.id}-{training_number(attempt)}",
        "WANDB_RUN_GROUP": f"{label} ({run[:6]}-{trial.config.id})",
        "WANDB_NAME": f"{label} {trial.split.name}",
        "WANDB_RESUME": "allow",
    }
