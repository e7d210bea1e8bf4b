"""The states of the global random generators, as far as their libraries are loaded."""

from __future__ import annotations

import functools
import random
import sys
from collections.abc import Callable
from typing import Any

from foldrunner.worker.imports import when_imported


def _torch_state(torch: Any) -> dict[str, list[Any]]:
    # As plain lists: a checkpoint's tensors may be mapped to another device as it loads.
    cards = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return {"cpu": torch.get_rng_state().tolist(), "cuda": [state.tolist() for state in cards]}


def _set_torch_state(torch: Any, state: dict[str, list[Any]]) -> None:
    as_state = functools.partial(torch.tensor, dtype=torch.uint8, device="cpu")
    torch.set_rng_state(as_state(state["cpu"]))
    for card, values in enumerate(state["cuda"][: torch.cuda.device_count()]):
        torch.cuda.set_rng_state(as_state(values), card)


_GENERATORS: dict[str, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    random.__name__: (lambda module: module.getstate(), lambda module, state: module.setstate(state)),
    "numpy.random": (lambda module: module.get_state(), lambda module, state: module.set_state(state)),
    "torch": (_torch_state, _set_torch_state),
    "monai.transforms.transform": (
        lambda module: module.Randomizable.R.get_state(),
        lambda module, state: module.Randomizable.R.set_state(state),
    ),
}


def generator_states() -> dict[str, Any]:
    return {name: read(sys.modules[name]) for name, (read, _) in _GENERATORS.items() if name in sys.modules}


def restore_generators(states: dict[str, Any]) -> None:
    for name, state in states.items():
        when_imported(name, functools.partial(_restore, name, state))


def _restore(name: str, state: Any, module: Any) -> None:
    _GENERATORS[name][1](module, state)
