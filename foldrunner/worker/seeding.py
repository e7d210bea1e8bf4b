"""Seeds each generator before the user's code can draw from it, or seed it otherwise."""

from __future__ import annotations

import random
from typing import Any

from foldrunner.worker.imports import when_imported


def seed_everything(seed: int) -> None:
    def seed_randomizable(module: Any) -> None:
        module.Randomizable.R.seed(seed)

    random.seed(seed)
    when_imported("numpy.random", lambda module: module.seed(seed))
    when_imported("torch", lambda torch: torch.manual_seed(seed))
    # Not MONAI's set_determinism(), which also changes the cuDNN flags.
    when_imported("monai.utils.misc", lambda module: setattr(module, "_seed", seed))
    when_imported("monai.transforms.transform", seed_randomizable)
