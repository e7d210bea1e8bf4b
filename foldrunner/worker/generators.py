"""Reads and sets the states of random generators: the global ones, and single ones of Python, NumPy and torch."""

from __future__ import annotations

import functools
import random
import sys
from collections.abc import Callable
from typing import Any

from foldrunner.options.checks import is_instance
from foldrunner.worker.hooks.imports import when_imported


def _torch_state(torch: Any) -> dict[str, list[Any]]:
    # As plain lists: a checkpoint's tensors may be mapped to another device as it loads.
    cards = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return {"cpu": torch.get_rng_state().tolist(), "cuda": [state.tolist() for state in cards]}


def _as_torch_state(values: list[int]) -> Any:
    torch = sys.modules["torch"]
    return torch.tensor(values, dtype=torch.uint8, device="cpu")


def _set_torch_state(torch: Any, state: dict[str, list[Any]]) -> None:
    torch.set_rng_state(_as_torch_state(state["cpu"]))
    for card, values in enumerate(state["cuda"][: torch.cuda.device_count()]):
        torch.cuda.init()  # or the state would be queued, and a seed that the task has set would overwrite it
        torch.cuda.set_rng_state(_as_torch_state(values), card)


_GLOBAL_GENERATORS: dict[str, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    random.__name__: (lambda module: module.getstate(), lambda module, state: module.setstate(state)),
    "numpy.random": (lambda module: module.get_state(), lambda module, state: module.set_state(state)),
    "torch": (_torch_state, _set_torch_state),
    "monai.transforms.transform": (
        lambda module: module.Randomizable.R.get_state(),
        lambda module, state: module.Randomizable.R.set_state(state),
    ),
}


def global_states() -> dict[str, Any]:
    return {name: read(sys.modules[name]) for name, (read, _) in _GLOBAL_GENERATORS.items() if name in sys.modules}


def restore_global_states(states: dict[str, Any]) -> None:
    for name, state in states.items():
        if name in sys.modules:
            _restore(name, state, sys.modules[name])  # not as a hook, whose failure would not stop the trial
        else:
            when_imported(name, functools.partial(_restore, name, state))


def _restore(name: str, state: Any, module: Any) -> None:
    _GLOBAL_GENERATORS[name][1](module, state)


def generator_kinds() -> tuple[type, ...]:
    """As far as their libraries are loaded."""
    kinds: list[type] = [random.Random]
    if numpy_random := sys.modules.get("numpy.random"):
        kinds += [numpy_random.RandomState, numpy_random.Generator]
    if torch := sys.modules.get("torch"):
        kinds.append(torch.Generator)
    return tuple(kinds)


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if is_instance(generator, "torch", "Generator"):
        return generator.get_state().tolist()
    if is_instance(generator, "numpy.random", "Generator"):
        return generator.bit_generator.state
    return generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif is_instance(generator, "torch", "Generator"):
        generator.set_state(_as_torch_state(state))
    elif is_instance(generator, "numpy.random", "Generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
