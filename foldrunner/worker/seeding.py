"""Seeds each global generator before the user's code can draw from it, or seed it otherwise."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

from foldrunner.worker.generators import global_states, restore_global_states
from foldrunner.worker.hooks.imports import when_imported

_HOLDER_OF_MONAIS_SEED = "monai.utils.misc"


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
    when_imported(_HOLDER_OF_MONAIS_SEED, lambda module: setattr(module, "_seed", seed))
    when_imported("monai.transforms.transform", seed_randomizable)


@contextlib.contextmanager
def seeded_for_a_while(seed: int) -> Iterator[None]:
    """For a process that lives on. With MONAI's seed left set, a later `Compose` would count as seeded."""
    states, monais_seed = global_states(), getattr(sys.modules.get(_HOLDER_OF_MONAIS_SEED), "_seed", None)
    try:
        seed_everything(seed)
        yield
    finally:
        restore_global_states(states)
        if holder := sys.modules.get(_HOLDER_OF_MONAIS_SEED):
            vars(holder)["_seed"] = monais_seed
