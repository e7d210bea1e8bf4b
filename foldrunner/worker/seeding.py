"""Seeds each global generator before the user's code can draw from it, or seed it otherwise."""

from __future__ import annotations

import random
from typing import Any

from foldrunner.worker.hooks.imports import when_imported


def seed_everything(seed: int) -> None:
    def seed_torch(torch: Any) -> None:
        torch.manual_seed(seed)
        # Until CUDA starts, torch keeps seeds apart and then runs them last, over any state that the task has restored.
        seeds = torch.cuda._lazy_seed_tracker
        torch.cuda._queued_calls.extend(filter(None, seeds.get_calls()))
        seeds.__init__()

    def seed_randomizable(module: Any) -> None:
        module.Randomizable.R.seed(seed)

    random.seed(seed)
    when_imported("numpy.random", lambda module: module.seed(seed))
    when_imported("torch", seed_torch)
    # Not MONAI's set_determinism(), which also changes the cuDNN flags.
    when_imported("monai.utils.misc", lambda module: setattr(module, "_seed", seed))
    when_imported("monai.transforms.transform", seed_randomizable)
