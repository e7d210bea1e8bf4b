"""Finds, captures and restores all that an Ignite engine needs to go on."""

from __future__ import annotations

import inspect
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine
from ignite.metrics import Metric

from foldrunner.errors import ArgumentError, FoldrunnerError

_PROGRESS = ("epoch", "iteration", "epoch_length")
_RESULTS = ("metrics", "best_metric", "best_metric_epoch")
_MOST_PARTS = 1000  # a longer list holds cases, not transforms
_NOT_A_PIPELINE = (type, str, bytes, torch.Tensor, np.ndarray, Engine)


class EngineState:
    def __init__(self, engine: Engine, given: Mapping[str, Any], evaluator: Engine | None) -> None:
        for name, part in given.items():
            if not _has_state(part):
                raise ArgumentError(f"save[{name!r}] needs state_dict() and load_state_dict(), as a model has.")
        self.engines = [engine, *([evaluator] if evaluator else [])]
        self.has_weights = bool(given) or _has_state(getattr(engine, "network", None))
        self._parts: dict[str, Any] = {}
        for name, part in given.items():
            self._add(name, part)
        for one in self.engines:  # grows as evaluators are found
            for owner in (one, *_handlers(one)):
                self._add(type(owner).__name__, owner)
                for name, part in getattr(owner, "__dict__", {}).items():
                    self._add(f"{type(owner).__name__}.{name}", part)

    def _add(self, name: str, part: Any) -> None:
        if isinstance(part, Engine):
            self.engines += [] if part in self.engines else [part]
        elif _has_state(part) and not isinstance(part, Metric) and all(part is not p for p in self._parts.values()):
            while name in self._parts:
                name += "'"
            self._parts[name] = part

    def capture(self) -> dict[str, Any]:
        trainer = self.engines[0]
        return {
            "progress": {name: getattr(trainer.state, name) for name in (*_PROGRESS, *trainer.state_dict_user_keys)},
            "results": [
                {name: getattr(one.state, name) for name in _RESULTS if hasattr(one.state, name)}
                for one in self.engines
            ],
            "parts": {name: part.state_dict() for name, part in self._parts.items()},
            "generators": {path: _generator_state(generator) for path, generator in self._generators()},
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        if differing := sorted(saved["parts"].keys() ^ self._parts.keys()):
            raise FoldrunnerError(
                f"The checkpoint is from an engine with other parts: {', '.join(differing)}. "
                "Run the trial again from its start, with rerun=."
            )
        for name, part in self._parts.items():
            part.load_state_dict(saved["parts"][name])
        for one, results in zip(self.engines, saved["results"], strict=False):
            vars(one.state).update(results)
        vars(self.engines[0].state).update(saved["progress"])
        for path, generator in self._generators():
            if path in saved["generators"]:
                _set_generator_state(generator, saved["generators"][path])

    def _generators(self) -> Iterator[tuple[str, Any]]:
        """Each random MONAI transform has a generator of its own, which no global state reaches."""
        seen: set[int] = set()
        for index, one in enumerate(self.engines):
            loader = getattr(one, "data_loader", one.state.dataloader if index == 0 else None)
            yield from _generators_in(loader, f"{index}.loader", seen)
            yield from _generators_in(getattr(one, "prepare_batch", None), f"{index}.prepare_batch", seen)


def _handlers(engine: Engine) -> Iterator[Any]:
    for registered in engine._event_handlers.values():
        for function, *_ in registered:
            handler = inspect.unwrap(function)
            owner = getattr(handler, "__self__", handler)
            if not inspect.isroutine(owner) and not type(owner).__module__.startswith("foldrunner."):
                yield owner


def _has_state(part: Any) -> bool:
    return all(callable(getattr(type(part), name, None)) for name in ("state_dict", "load_state_dict"))


def _generators_in(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(value) in seen or isinstance(value, _NOT_A_PIPELINE) or inspect.ismodule(value):
        return
    seen.add(id(value))
    if isinstance(value, np.random.RandomState | np.random.Generator | torch.Generator | random.Random):
        yield path, value
    elif isinstance(value, list | tuple):
        for index, part in enumerate(value if len(value) <= _MOST_PARTS else ()):
            yield from _generators_in(part, f"{path}[{index}]", seen)
    else:
        for name, part in getattr(value, "__dict__", {}).items():
            yield from _generators_in(part, f"{path}.{name}", seen)


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
