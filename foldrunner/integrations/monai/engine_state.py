"""Finds, captures and restores all that an Ignite engine needs to go on."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from ignite.engine import Engine
from ignite.handlers import Checkpoint
from ignite.metrics import Metric

from foldrunner.core.options.checks import is_instance, spell
from foldrunner.core.trial.generators import Held, generators_in, set_state, state_of
from foldrunner.errors import ArgumentError, FoldrunnerError

_PROGRESS = ("epoch", "iteration", "epoch_length")
_RESULTS = ("metrics", "best_metric", "best_metric_epoch")


class EngineState:
    """The parts of an engine, its handlers and its evaluators that have a state."""

    def __init__(self, engine: Engine, given: Mapping[str, Any], evaluator: Engine | None) -> None:
        for name, part in given.items():
            if not _has_state(part):
                raise ArgumentError(f"save[{name!r}] needs state_dict() and load_state_dict(), as a model has.")
        self.engines = [engine, *([evaluator] if evaluator else [])]
        self.has_weights = bool(given) or _has_state(getattr(engine, "network", None))
        self._parts: dict[str, Any] = {}
        for name, part in given.items():
            self._add(name, part)
        self._add_parts_of_engines(0)
        # A checkpoint must hold the parts found so far, and only these engines' metrics are reported.
        # What is found below is restored if the checkpoint has it.
        self._required, self.reported_engines = set(self._parts), list(self.engines)
        for one in self.engines:
            known = len(self.engines)
            for named in _engines_named_in_handlers(one):
                self._add("", named)
            self._add_parts_of_engines(known)

    def _add_parts_of_engines(self, first: int) -> None:
        for one in itertools.islice(self.engines, first, None):  # grows as evaluators are found
            for owner in (one, *_handlers(one)):
                self._add(type(owner).__name__, owner)
                for name, part in getattr(owner, "__dict__", {}).items():
                    self._add(f"{type(owner).__name__}.{name}", part)

    def _add(self, name: str, part: Any) -> None:
        if isinstance(part, Engine):
            if part not in self.engines:
                self.engines.append(part)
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
            "generators": {held.path: state_of(held.generator) for held in self._generators()},
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        unknown = saved["parts"].keys() - self._parts.keys()
        lacking = self._required - saved["parts"].keys()
        if unknown or lacking:
            raise FoldrunnerError(
                f"The checkpoint is from an engine with other parts: {', '.join(sorted(unknown | lacking))}. "
                f"Run the trial again from its start, with {spell('rerun')}."
            )
        for name, state in saved["parts"].items():
            self._restore_part(name, state)
        self._restore_progress(saved)

    def restore_what_fits(self, saved: Mapping[str, Any]) -> None:
        """Restores the parts that load without an error.

        Handlers may yet change the others, as by adding a group of parameters to the optimizer.
        """
        for name, state in saved["parts"].items():
            with contextlib.suppress(Exception):
                self._restore_part(name, state)
        self._restore_progress(saved)

    def _restore_part(self, name: str, state: Any) -> None:
        part = self._parts[name]
        if is_instance(part, "torch.optim", "Optimizer"):
            part.state.clear()  # or the old state and the new would both be on the card for a moment
        part.load_state_dict(state)
        if isinstance(part, Checkpoint):
            _forget_deleted_models(part)

    def _restore_progress(self, saved: Mapping[str, Any]) -> None:
        for one, results in zip(self.engines, saved["results"], strict=False):
            vars(one.state).update(results)
        vars(self.engines[0].state).update(saved["progress"])
        for held in self._generators():
            if held.path in saved["generators"]:
                set_state(held.generator, saved["generators"][held.path])

    def _generators(self) -> Iterator[Held]:
        """Finds the loaders' generators. Each random MONAI transform has its own, which no global state reaches."""
        roots = []
        for index, one in enumerate(self.engines):
            loader = getattr(one, "data_loader", one.state.dataloader if index == 0 else None)
            roots += [(f"{index}.loader", loader), (f"{index}.prepare_batch", getattr(one, "prepare_batch", None))]
        return generators_in(roots, not_inside=(Engine,))


def _handlers(engine: Engine) -> Iterator[Any]:
    for registered in engine._event_handlers.values():
        for function, *_ in registered:
            handler = inspect.unwrap(function)
            owner = getattr(handler, "__self__", handler)
            if not inspect.isroutine(owner) and not type(owner).__module__.startswith("foldrunner."):
                yield owner


def _has_state(part: Any) -> bool:
    return all(callable(getattr(type(part), name, None)) for name in ("state_dict", "load_state_dict"))


def _engines_named_in_handlers(engine: Engine) -> Iterator[Engine]:
    """Finds the engines that handlers refer to.

    In plain Ignite, `lambda: evaluator.run(loader)` may be the only link.
    """
    for registered in engine._event_handlers.values():
        for function, arguments, keywords in registered:
            handler, named = inspect.unwrap(function), [*arguments, *keywords.values()]
            if inspect.isfunction(handler):
                with contextlib.suppress(ValueError):  # a variable that is not assigned yet
                    reached = inspect.getclosurevars(handler)
                    named += [*reached.nonlocals.values(), *reached.globals.values()]
            yield from (value for value in named if isinstance(value, Engine))


def _forget_deleted_models(saver: Checkpoint) -> None:
    """Removes deleted files from Ignite's list of saved models, or it would fail to delete them again.

    It may have replaced a model by a better one after our checkpoint was saved.
    """
    folder = getattr(saver.save_handler, "dirname", None)
    fixed_name = getattr(saver.save_handler, "filename", None)  # MONAI's, which then ignores the saver's names
    if folder is not None and fixed_name is None:
        saver._saved = [item for item in saver._saved if os.path.exists(os.path.join(folder, item.filename))]
